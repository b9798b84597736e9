#include "shardkeep/storage/memory_store.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <mutex>
#include <set>
#include <shared_mutex>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

struct Contents {
  std::shared_mutex mutex;
  std::string bytes;

  int64_t size() {
    const std::shared_lock lock(mutex);
    return std::ssize(bytes);
  }
};

class MemoryFile final : public ReadFile, public WriteFile {
 public:
  MemoryFile(std::string path, std::shared_ptr<Contents> contents)
      : path_(std::move(path)), contents_(std::move(contents)) {}

  int64_t size() const override { return contents_->size(); }
  bool IsCached(int64_t /*offset*/, int64_t /*size*/) override { return true; }

  absl::Status ReadAt(int64_t offset, std::span<std::byte> out, Caching /*caching*/) override {
    if (out.empty()) return absl::OkStatus();
    const std::shared_lock lock(contents_->mutex);
    if (offset + out.size() > contents_->bytes.size()) {
      return absl::DataLossError(
          absl::StrCat(Quoted(path_), " ends before byte ", offset + out.size() - 1));
    }
    std::ranges::copy(AsBytes(contents_->bytes).subspan(offset, out.size()), out.begin());
    return absl::OkStatus();
  }

  absl::Status WriteAt(int64_t offset, std::span<const std::byte> data) override {
    const std::unique_lock lock(contents_->mutex);
    std::string& bytes = contents_->bytes;
    bytes.resize(std::max(bytes.size(), offset + data.size()));
    std::ranges::copy(data, AsWritableBytes(bytes).begin() + offset);
    return absl::OkStatus();
  }

  absl::Status Finish() override { return absl::OkStatus(); }

 private:
  std::string path_;
  std::shared_ptr<Contents> contents_;
};

class MemoryStore final : public Store {
 public:
  std::string Normalize(const std::string& path) const override {
    const std::filesystem::path normal = std::filesystem::path("/" + path).lexically_normal();
    return normal.has_filename() ? normal : normal.parent_path();
  }

  absl::StatusOr<FileInfo> Stat(const std::string& path) override {
    if (const auto contents = Find(path)) return FileInfo{.size = contents->size()};
    SK_RETURN_IF_ERROR(List(path).status());
    return FileInfo{.is_folder = true};
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    std::string prefix = Normalize(folder);
    if (prefix != "/") prefix += '/';
    std::set<std::string> names;
    const std::scoped_lock lock(mutex_);
    for (auto it = files_.lower_bound(prefix); it != files_.end() && it->first.starts_with(prefix);
         ++it) {
      const std::string below = it->first.substr(prefix.size());
      names.insert(below.substr(0, below.find('/')));
    }
    if (names.empty()) return Absent(folder);
    return std::vector(names.begin(), names.end());
  }

  absl::StatusOr<std::unique_ptr<ReadFile>> Open(const std::string& path) override {
    auto contents = Find(path);
    if (contents == nullptr) return Absent(path);
    return std::make_unique<MemoryFile>(path, std::move(contents));
  }

  absl::StatusOr<std::unique_ptr<WriteFile>> Create(const std::string& path,
                                                    int64_t size) override {
    auto contents = std::make_shared<Contents>();
    contents->bytes.resize(size);
    const std::scoped_lock lock(mutex_);
    if (!files_.try_emplace(Normalize(path), contents).second) return Taken(path);
    return std::make_unique<MemoryFile>(path, std::move(contents));
  }

  absl::Status Touch(const std::string& path) override {
    const std::scoped_lock lock(mutex_);
    files_.try_emplace(Normalize(path), std::make_shared<Contents>());
    return absl::OkStatus();
  }

  absl::Status Publish(const std::string& ticket, const std::string& path, std::string_view bytes,
                       IfExists if_exists) override {
    auto contents = std::make_shared<Contents>();
    contents->bytes = bytes;
    const std::scoped_lock lock(mutex_);
    if (if_exists == IfExists::kFail && files_.contains(Normalize(path))) return Taken(path);
    if (files_.erase(Normalize(ticket)) == 0) return Absent(ticket);
    files_[Normalize(path)] = std::move(contents);
    return absl::OkStatus();
  }

  absl::Status Place(const std::string& from, const std::string& to, IfExists if_exists) override {
    const std::scoped_lock lock(mutex_);
    const Files moved = Extract(from);
    if (moved.empty()) return Absent(from);
    const Files replaced = Extract(to);
    const bool refused = if_exists == IfExists::kFail && !replaced.empty();
    if (refused) Insert(replaced, to);
    Insert(moved, refused ? from : to);
    return refused ? Taken(to) : absl::OkStatus();
  }

  absl::Status Swap(const std::string& first, const std::string& second) override {
    const std::scoped_lock lock(mutex_);
    const Files one = Extract(first);
    const Files other = Extract(second);
    const bool refused = one.empty() || other.empty();
    Insert(one, refused ? first : second);
    Insert(other, refused ? second : first);
    return refused ? Absent(one.empty() ? first : second) : absl::OkStatus();
  }

  bool CanShare() const override { return true; }

  absl::Status Share(const std::string& from, const std::string& to) override {
    std::shared_ptr<Contents> contents = Find(from);
    if (contents == nullptr) return Absent(from);
    const std::scoped_lock lock(mutex_);
    return files_.try_emplace(Normalize(to), std::move(contents)).second ? absl::OkStatus()
                                                                         : Taken(to);
  }

  absl::Status Rename(const std::string& from, const std::string& to) override {
    return Place(from, to, IfExists::kReplace);
  }

  absl::Status Remove(const std::string& path) override {
    const std::scoped_lock lock(mutex_);
    files_.erase(Normalize(path));
    return absl::OkStatus();
  }

  // A folder is only the common prefix of some paths, so there is nothing to remove or sync.
  absl::Status RemoveFolder(const std::string& /*folder*/) override { return absl::OkStatus(); }
  absl::Status Sync(const std::string& /*folder*/) override { return absl::OkStatus(); }

  absl::Status Link(const std::string& /*target*/, const std::string& /*path*/) override {
    return absl::UnimplementedError("the memory store has no symbolic links");
  }

  absl::StatusOr<std::string> ReadLink(const std::string& path) override {
    SK_RETURN_IF_ERROR(Stat(path).status());
    return "";
  }

 private:
  using Files = std::map<std::string, std::shared_ptr<Contents>>;

  // Removes the file at `path`, or the files under it, and returns them by their paths relative to
  // it.
  Files Extract(const std::string& path) {
    const std::string top = Normalize(path);
    Files taken;
    for (auto it = files_.lower_bound(top); it != files_.end() && it->first.starts_with(top);) {
      const std::string rest = it->first.substr(top.size());
      const bool inside = rest.empty() || rest[0] == '/';
      if (inside) taken[rest] = it->second;
      it = inside ? files_.erase(it) : std::next(it);
    }
    return taken;
  }

  void Insert(const Files& files, const std::string& path) {
    for (const auto& [rest, contents] : files) files_[Normalize(path) + rest] = contents;
  }

  static absl::Status Taken(const std::string& path) {
    return absl::AlreadyExistsError(absl::StrCat(Quoted(path), " already exists"));
  }

  std::shared_ptr<Contents> Find(const std::string& path) {
    const std::scoped_lock lock(mutex_);
    const auto found = files_.find(Normalize(path));
    return found == files_.end() ? nullptr : found->second;
  }

  std::mutex mutex_;
  Files files_;
};

}  // namespace

std::shared_ptr<Store> MakeMemoryStore() { return std::make_shared<MemoryStore>(); }

}  // namespace shardkeep
