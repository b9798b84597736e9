#include "shardkeep/storage/stores/object_store.h"

#include <algorithm>
#include <atomic>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/parallel.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

// Foreign files have a header beside each tensor. A small read therefore fetches and caches a whole
// block, which keeps the number of requests in proportion to the bytes.
constexpr int64_t kSmallRead = 64 << 10;
constexpr int64_t kCachedBlock = 512 << 10;
constexpr size_t kMostBlocks = 16;

// Returns the length of the "scheme://" at the start of `path`, or 0.
size_t SizeOfScheme(const std::string& path) {
  return SchemeOf(path).empty() ? 0 : SchemeOf(path).size() + 3;
}

uint64_t NextFileNumber() {
  static std::atomic<uint64_t> next = 0;
  return next++;
}

}  // namespace

class ObjectStore::File final : public ReadFile {
 public:
  File(std::shared_ptr<ObjectStore> store, std::string path, Object object)
      : store_(std::move(store)), path_(std::move(path)), object_(std::move(object)) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() override {
    const std::scoped_lock lock(store_->blocks_mutex_);
    store_->blocks_.remove_if([&](const Block& block) { return block.file == number_; });
  }

  int64_t size() const override { return object_.size; }
  std::string version() const override { return object_.version; }
  bool IsCached(int64_t /*offset*/, int64_t /*size*/) override { return false; }

  absl::Status ReadAt(int64_t offset, std::span<std::byte> out, Caching caching) override {
    if (out.empty()) return absl::OkStatus();
    const int64_t stop = offset + std::ssize(out);
    if (stop > size()) {
      return absl::DataLossError(absl::StrCat(Quoted(path_), " ends before byte ", stop - 1));
    }
    if (stop <= std::ssize(object_.start)) {
      std::ranges::copy(AsBytes(object_.start).subspan(offset, out.size()), out.begin());
      return absl::OkStatus();
    }
    if (caching == Caching::kBypass || std::ssize(out) > kSmallRead) return Read(offset, out);
    while (offset < stop) {
      const int64_t start = RoundDown(offset, kCachedBlock);
      SK_ASSIGN_OR_RETURN(const auto block, BlockAt(start));
      const int64_t count = std::min(stop, start + kCachedBlock) - offset;
      std::ranges::copy(AsBytes(*block).subspan(offset - start, count), out.begin());
      out = out.subspan(count);
      offset += count;
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Read(int64_t offset, std::span<std::byte> out) {
    absl::Status status = store_->Read(path_, object_.version, offset, out);
    if (!absl::IsNotFound(status)) return status;
    return absl::DataLossError(Quoted(path_) + " was removed or replaced while it was being read");
  }

  absl::StatusOr<std::shared_ptr<const std::string>> BlockAt(int64_t start) {
    std::list<Block>& blocks = store_->blocks_;
    std::unique_lock lock(store_->blocks_mutex_);
    const auto found = std::ranges::find_if(
        blocks, [&](const Block& block) { return block.file == number_ && block.offset == start; });
    if (found != blocks.end()) {
      blocks.splice(blocks.begin(), blocks, found);
      return found->bytes;
    }
    lock.unlock();
    auto bytes = std::make_shared<std::string>(std::min(kCachedBlock, size() - start), '\0');
    SK_RETURN_IF_ERROR(Read(start, AsWritableBytes(*bytes)));
    lock.lock();
    blocks.push_front({number_, start, bytes});
    if (blocks.size() > kMostBlocks) blocks.pop_back();
    return bytes;
  }

  const std::shared_ptr<ObjectStore> store_;
  const std::string path_;
  const Object object_;
  const uint64_t number_ = NextFileNumber();
};

std::string ObjectStore::Normalize(const std::string& path) const {
  const size_t scheme = SizeOfScheme(path);
  std::string rest = std::filesystem::path(path.substr(scheme)).lexically_normal();
  if (rest.ends_with('/')) rest.pop_back();
  return path.substr(0, scheme) + rest;
}

absl::StatusOr<FileInfo> ObjectStore::Stat(const std::string& path) {
  const absl::StatusOr<Object> object = Peek(Normalize(path));
  // An access policy for "folder/*" does not cover the key "folder", so a denied path may still be
  // a folder.
  if (absl::IsPermissionDenied(object.status())) {
    const auto names = Names(Normalize(path), true);
    if (names.ok() && !names->empty()) return FileInfo{.is_folder = true};
  }
  SK_RETURN_IF_ERROR(IgnoreAbsence(object.status()));
  // Some tools mark a folder with an empty object of its name.
  if (object.ok() && object->size > 0) return FileInfo{.size = object->size};
  SK_ASSIGN_OR_RETURN(const std::vector<std::string> names, Names(Normalize(path), true));
  if (names.empty() && !object.ok()) return Absent(path);
  return FileInfo{.is_folder = !names.empty()};
}

absl::StatusOr<std::vector<std::string>> ObjectStore::List(const std::string& folder) {
  SK_ASSIGN_OR_RETURN(std::vector<std::string> names, Names(Normalize(folder), false));
  if (names.empty()) return Absent(folder);
  // A key may have any components, but a path with an empty one, "." or ".." would not lead to it.
  std::erase_if(
      names, [](const std::string& name) { return name.empty() || name == "." || name == ".."; });
  std::ranges::sort(names);
  names.erase(std::ranges::unique(names).begin(), names.end());
  return names;
}

absl::StatusOr<std::unique_ptr<ReadFile>> ObjectStore::Open(const std::string& path) {
  SK_ASSIGN_OR_RETURN(Object object, Peek(Normalize(path)));
  return std::make_unique<File>(shared_from_this(), Normalize(path), std::move(object));
}

absl::Status ObjectStore::Touch(const std::string& path) {
  const std::string normal = Normalize(path);
  absl::Status found;
  SK_RETURN_IF_ERROR(CheckAbove(normal, [&] {
    found = Peek(normal).status();
    return absl::OkStatus();
  }));
  return absl::IsNotFound(found) ? Put(normal, {}) : found;
}

absl::Status ObjectStore::Retire(const std::string& path, const std::string& tombstone) {
  SK_ASSIGN_OR_RETURN(const Object object, Peek(Normalize(path)));
  SK_RETURN_IF_ERROR(Revoke(Normalize(path), object));
  SK_RETURN_IF_ERROR(Put(Normalize(tombstone), {}));
  return Remove(path);
}

absl::Status ObjectStore::CheckFree(const std::string& path, IfExists if_exists) {
  if (if_exists == IfExists::kReplace) return absl::OkStatus();
  const absl::Status found = Peek(path).status();
  return found.ok() ? absl::AlreadyExistsError(Quoted(path) + " already exists")
                    : IgnoreAbsence(found);
}

absl::Status ObjectStore::CheckAbove(const std::string& path,
                                     absl::FunctionRef<absl::Status()> meanwhile) {
  if (HasFolders()) return meanwhile();
  // The file's own folder is left out: a save has looked at that, or has made up its name.
  std::vector<std::string> folders;
  for (size_t end = path.find('/', SizeOfScheme(path) + 1); end < path.rfind('/');
       end = path.find('/', end + 1)) {
    folders.push_back(path.substr(0, end));
  }
  return InParallel(std::ssize(folders) + 1, RequestsAtOnce(*this), [&](int64_t i) -> absl::Status {
    if (i == 0) return meanwhile();
    // Errors are ignored, since an access policy may forbid the request. An empty object only marks
    // a folder.
    const absl::StatusOr<Object> object = Peek(folders[i - 1]);
    if (!object.ok() || object->size == 0) return absl::OkStatus();
    return absl::AlreadyExistsError(Quoted(folders[i - 1]) +
                                    " is a file, so nothing can be saved under it");
  });
}

absl::Status ObjectStore::Swap(const std::string& /*first*/, const std::string& /*second*/) {
  return absl::UnimplementedError("an object store cannot swap two folders");
}

absl::Status ObjectStore::Rename(const std::string& from, const std::string& /*to*/) {
  return absl::UnimplementedError("an object store cannot rename " + Quoted(from));
}

absl::Status ObjectStore::Link(const std::string& /*target*/, const std::string& /*path*/) {
  return absl::UnimplementedError("an object store has no symbolic links");
}

}  // namespace shardkeep
