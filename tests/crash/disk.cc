#include "crash/disk.h"

#include <fcntl.h>
#include <sys/types.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <mutex>
#include <optional>
#include <random>
#include <set>

#include "shardkeep/base/bytes.h"
#include "shardkeep/storage/posix_store.h"
#include "support/checks.h"

namespace shardkeep::testing {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kSector = 512;
constexpr int kRandomCuts = 3;

enum class Kind : uint8_t { kFolder, kFile, kLink };
enum class Fate : uint8_t { kKept, kLost, kTorn };

// The log of events, and the current tree, which gives the nodes of paths and descriptors.
struct Recorder {
  // Returns `path` relative to the root ("" for the root itself), or nullopt if it is outside.
  std::optional<std::string> Relative(const std::string& path) const {
    if (root.empty() || !(path + "/").starts_with(root + "/")) return std::nullopt;
    return path.substr(std::min(path.size(), root.size() + 1));
  }

  void Name(const char* call, const std::string& path, int node) {
    const fs::path place = path;
    events.push_back({call, path, live.at(place.parent_path()), {{place.filename(), node}}});
    if (node < 0) {
      live.erase(path);
    } else {
      live[path] = node;
    }
  }

  void Make(const char* call, const std::string& path, Kind kind) {
    kinds.push_back(kind);
    Name(call, path, static_cast<int>(kinds.size()) - 1);
  }

  // Removes all that lies under the folder `path` from `live`, and returns those nodes by their
  // paths without the folder's.
  std::map<std::string, int> TakeBelow(const std::string& path) {
    std::map<std::string, int> below;
    std::erase_if(live, [&](const auto& item) {
      if (!item.first.starts_with(path + "/")) return false;
      below[item.first.substr(path.size())] = item.second;
      return true;
    });
    return below;
  }

  void Rename(const std::string& from, const std::string& to, bool exchange) {
    const int node = live.at(from);
    if (live.contains(to) && live[to] == node) return;
    const std::map<std::string, int> going = TakeBelow(from);
    for (const auto& [rest, inner] : TakeBelow(to)) live[from + rest] = inner;
    for (const auto& [rest, inner] : going) live[to + rest] = inner;
    Name("unlink", from, exchange ? live.at(to) : -1);
    Name("rename", to, node);
    const DiskEvent& removal = events[events.size() - 2];
    if (removal.node != events.back().node) return;
    events.back().names.push_back(removal.names[0]);
    events.erase(events.end() - 2);
  }

  std::mutex mutex;
  std::string root;
  std::vector<Kind> kinds;
  std::map<std::string, int> live;
  std::map<int, std::pair<int, std::string>> descriptors;
  std::vector<DiskEvent> events;
};

Recorder& TheRecorder() {
  static Recorder& recorder = *new Recorder;
  return recorder;
}

// Makes the real system call `call`. If that succeeds and `path` is under the root, calls `note` to
// record it.
template <typename Call, typename Note>
int OnPath(const char* path, Call call, Note note) {
  Recorder& disk = TheRecorder();
  const std::scoped_lock lock(disk.mutex);
  const int result = call();
  if (result < 0) return result;
  if (const auto relative = disk.Relative(path)) note(disk, *relative, result);
  return result;
}

void NoteWrite(int descriptor, int64_t offset, std::string bytes) {
  Recorder& disk = TheRecorder();
  const auto open = disk.descriptors.find(descriptor);
  if (open == disk.descriptors.end()) return;
  disk.events.push_back(
      {"write", open->second.second, open->second.first, {}, offset, std::move(bytes)});
}

Image Replay(size_t position, const std::map<size_t, Fate>& fates, std::mt19937& random) {
  const Recorder& disk = TheRecorder();
  std::map<int, std::map<std::string, int>> folders;
  std::map<int, std::string> files;
  for (size_t i = 0; i < position; ++i) {
    const DiskEvent& event = disk.events[i];
    const Fate fate = fates.contains(i) ? fates.at(i) : Fate::kKept;
    if (fate == Fate::kLost) continue;
    for (const auto& [name, node] : event.names) folders[event.node][name] = node;
    if (event.call != "write") continue;
    std::string& file = files[event.node];
    file.resize(std::max(file.size(), event.offset + event.bytes.size()));
    for (int64_t at = 0; at < std::ssize(event.bytes); at += kSector) {
      const std::string sector = event.bytes.substr(at, kSector);
      if (fate == Fate::kKept || random() % 2 == 0) {
        file.replace(event.offset + at, sector.size(), sector);
      }
    }
  }
  Image image;
  const std::function<void(int, const fs::path&)> walk = [&](int folder, const fs::path& path) {
    for (const auto& [name, node] : folders[folder]) {
      if (node >= 0 && disk.kinds[node] == Kind::kFolder) walk(node, path / name);
      if (node >= 0 && disk.kinds[node] == Kind::kFile) image[path / name] = files[node];
    }
  };
  walk(0, "");
  return image;
}

}  // namespace

void WriteImage(const Image& image, const std::string& root) {
  const std::shared_ptr<Store> store = MakePosixStore();
  for (const auto& [name, bytes] : image) {
    const fs::path path = fs::path(root) / name;
    const auto file = Ok(store->Create(path, 0));
    RequireOk(file->WriteAt(0, AsBytes(bytes)));
    RequireOk(file->Finish());
    for (auto above = path; above != root;) RequireOk(store->Sync(above = above.parent_path()));
  }
}

Disk::Disk(std::string root) {
  Recorder& disk = TheRecorder();
  const std::scoped_lock lock(disk.mutex);
  disk.root = std::move(root);
  disk.kinds = {Kind::kFolder};
  disk.live = {{"", 0}};
  disk.events.clear();
}

Disk::~Disk() {
  const std::scoped_lock lock(TheRecorder().mutex);
  TheRecorder().root.clear();
  TheRecorder().descriptors.clear();
}

size_t Disk::position() const {
  const std::scoped_lock lock(TheRecorder().mutex);
  return TheRecorder().events.size();
}

const std::vector<DiskEvent>& Disk::events() const { return TheRecorder().events; }

std::vector<size_t> Disk::Unsynced(size_t position, const Ignore& ignore) const {
  std::vector<size_t> unsynced;
  std::set<int> synced;
  for (size_t i = position; i-- > 0;) {
    const DiskEvent& event = events()[i];
    if (event.call != "sync") {
      if (!synced.contains(event.node)) unsynced.push_back(i);
    } else if (!ignore || !ignore(i)) {
      synced.insert(event.node);
    }
  }
  return unsynced;
}

Image Disk::AfterRandomPowerCut(size_t position, std::mt19937& random) const {
  std::map<size_t, Fate> fates;
  for (const size_t event : Unsynced(position, nullptr)) {
    fates[event] = static_cast<Fate>(random() % 3);
  }
  return Replay(position, fates, random);
}

std::vector<Image> Disk::AfterPowerCut(size_t position, const Ignore& ignore) const {
  const std::vector<size_t> unsynced = Unsynced(position, ignore);
  std::mt19937 random(position);
  std::set<Image> images;
  const auto add = [&](const std::function<Fate(size_t)>& choose) {
    std::map<size_t, Fate> fates;
    for (const size_t event : unsynced) fates[event] = choose(event);
    images.insert(Replay(position, fates, random));
  };
  add([](size_t /*event*/) { return Fate::kKept; });
  add([](size_t /*event*/) { return Fate::kLost; });
  for (const size_t odd : unsynced) {
    add([&](size_t event) { return event == odd ? Fate::kKept : Fate::kLost; });
    add([&](size_t event) { return event == odd ? Fate::kLost : Fate::kKept; });
  }
  for (int i = 0; i < kRandomCuts; ++i) {
    add([&](size_t /*event*/) { return static_cast<Fate>(random() % 3); });
  }
  return {images.begin(), images.end()};
}

Image Disk::AfterKill(size_t position) const {
  std::mt19937 unused(position);
  return Replay(position, {}, unused);
}

Image Disk::RealImage() const {
  Image image;
  const fs::path root = TheRecorder().root;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root)) {
    if (entry.is_symlink() || !entry.is_regular_file()) continue;
    image[entry.path().lexically_relative(root)] = FileContents(entry.path());
  }
  return image;
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-declarations"
// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap names.
extern "C" {

int __real_open(const char* path, int flags, ...);
int __real_mkdir(const char* path, mode_t mode);
int __real_symlink(const char* target, const char* path);
int __real_link(const char* from, const char* to);
int __real_renameat2(int from_folder, const char* from, int to_folder, const char* to,
                     unsigned flags);
int __real_unlink(const char* path);
int __real_rmdir(const char* path);
int __real_fallocate(int descriptor, int mode, off_t offset, off_t size);
ssize_t __real_pwrite(int descriptor, const void* data, size_t size, off_t offset);

int __wrap_open(const char* path, int flags, mode_t mode) {
  const auto open = [&] {
    const int descriptor = __real_open(path, flags, mode);
    TheRecorder().descriptors.erase(descriptor);
    return descriptor;
  };
  return OnPath(path, open, [](Recorder& disk, const std::string& name, int descriptor) {
    if (!disk.live.contains(name)) disk.Make("create", name, Kind::kFile);
    disk.descriptors[descriptor] = {disk.live[name], name};
  });
}

int __wrap_mkdir(const char* path, mode_t mode) {
  return OnPath(
      path, [&] { return __real_mkdir(path, mode); },
      [](Recorder& disk, const std::string& name, int) {
        disk.Make("mkdir", name, Kind::kFolder);
      });
}

int __wrap_symlink(const char* target, const char* path) {
  return OnPath(
      path, [&] { return __real_symlink(target, path); },
      [](Recorder& disk, const std::string& name, int) { disk.Make("create", name, Kind::kLink); });
}

int __wrap_link(const char* from, const char* to) {
  return OnPath(
      to, [&] { return __real_link(from, to); },
      [&](Recorder& disk, const std::string& name, int) {
        disk.Name("link", name, disk.live.at(disk.Relative(from).value_or("")));
      });
}

int __wrap_renameat2(int from_folder, const char* from, int to_folder, const char* to,
                     unsigned flags) {
  return OnPath(
      to, [&] { return __real_renameat2(from_folder, from, to_folder, to, flags); },
      [&](Recorder& disk, const std::string& name, int) {
        disk.Rename(disk.Relative(from).value_or(""), name, (flags & RENAME_EXCHANGE) != 0);
      });
}

int __wrap_rename(const char* from, const char* to) {
  return __wrap_renameat2(AT_FDCWD, from, AT_FDCWD, to, 0);
}

int __wrap_unlink(const char* path) {
  return OnPath(
      path, [&] { return __real_unlink(path); },
      [](Recorder& disk, const std::string& name, int) { disk.Name("unlink", name, -1); });
}

int __wrap_rmdir(const char* path) {
  return OnPath(
      path, [&] { return __real_rmdir(path); },
      [](Recorder& disk, const std::string& name, int) { disk.Name("unlink", name, -1); });
}

int __wrap_fallocate(int descriptor, int mode, off_t offset, off_t size) {
  const std::scoped_lock lock(TheRecorder().mutex);
  const int result = __real_fallocate(descriptor, mode, offset, size);
  if (result == 0) NoteWrite(descriptor, offset + size, "");
  return result;
}

ssize_t __wrap_pwrite(int descriptor, const void* data, size_t size, off_t offset) {
  const std::scoped_lock lock(TheRecorder().mutex);
  const ssize_t count = __real_pwrite(descriptor, data, size, offset);
  if (count > 0) NoteWrite(descriptor, offset, {static_cast<const char*>(data), size_t(count)});
  return count;
}

// Only records the sync. The real disk is not what is being tested, and its syncs are slow.
int __wrap_fsync(int descriptor) {
  Recorder& disk = TheRecorder();
  const std::scoped_lock lock(disk.mutex);
  if (const auto open = disk.descriptors.find(descriptor); open != disk.descriptors.end()) {
    disk.events.push_back({"sync", open->second.second, open->second.first});
  }
  return 0;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier)
#pragma GCC diagnostic pop

}  // namespace shardkeep::testing
