// Where checkpoints are kept: the one seam between Shardkeep and a file system or an object store.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace shardkeep {

// I/O can bypass the page cache where its offset and its memory are multiples of this.
inline constexpr int64_t kIoAlignment = 4096;

// Advice: whether data should pass through the operating system's cache.
enum class Caching : uint8_t { kUse, kBypass };

class ReadFile {
 public:
  virtual ~ReadFile() = default;

  virtual int64_t size() const = 0;
  // Differs for a later file of the same path, and once this file has been written again in place.
  // Empty if the store cannot tell.
  virtual std::string version() const { return ""; }
  // Ranks that get the same text have opened one file, and not two files of one path.
  virtual std::string identity() const { return version(); }
  // Fills all of `out`. A file that ends too soon is DataLoss, and so is an object that has been
  // removed or replaced since it was opened.
  virtual absl::Status ReadAt(int64_t offset, std::span<std::byte> out, Caching caching) = 0;
  // Advice: whether most of these bytes can be read without waiting for a device.
  virtual bool IsCached(int64_t offset, int64_t size) = 0;
};

// A file that is destroyed without a successful Finish has unspecified contents.
class WriteFile {
 public:
  virtual ~WriteFile() = default;

  // Writes may come in any order, and at the same time, unless the store's Writing says otherwise.
  // They must not overlap, or leave gaps in the end.
  virtual absl::Status WriteAt(int64_t offset, std::span<const std::byte> data) = 0;
  // Makes the contents durable. The name is made durable by the next Publish or Sync of its folder.
  virtual absl::Status Finish() = 0;
  // Advice: whether a write only copies, one at a time, with no device to keep busy.
  virtual bool IsInMemory() const { return false; }
};

struct FileInfo {
  bool is_folder = false;
  int64_t size = 0;
  // Of the last change, in nanoseconds since 1970. 0 if the store does not say.
  int64_t time = 0;
};

// What a caller is about to rely on.
enum class Need : uint8_t { kDurableWrites, kCurrentListings };

enum class IfExists : uint8_t { kFail, kReplace };

// How a store wants a file to be written.
struct Writing {
  // Unless 0, it holds each run of this many bytes in memory until that is complete.
  int64_t part_size = 0;
  // Each write must start where the last one ended.
  bool in_order = false;
};

// Stores and their files may be used from many threads. Every error names the path. NotFound means
// that the store answered and the path is absent; a failure to find out is another error.
class Store {
 public:
  virtual ~Store() = default;

  // Whether each call is a request to an object store. Those are slow to start, so callers make
  // few, and many at once. There are then no links, and no folders but the paths' common parts.
  virtual bool HoldsObjects() const { return false; }
  virtual Writing WritingOf(int64_t /*size*/) const { return {}; }

  // Refuses a path that cannot be one of this store.
  virtual absl::Status Validate(const std::string& /*path*/) const { return absl::OkStatus(); }
  // One spelling for the many that a path has, by which ranks compare their arguments.
  virtual std::string Normalize(const std::string& path) const = 0;
  // The path without symbolic links, as far as it exists.
  virtual std::string Resolve(const std::string& path) const { return path; }
  // Refuses a path at which the store cannot give what is needed. The path need not exist.
  virtual absl::Status Require(Need /*need*/, const std::string& /*path*/) const {
    return absl::OkStatus();
  }

  // Drops what this machine has cached of a file that another machine may have replaced, grown or
  // removed. NotFound if that shows the file to be gone.
  virtual absl::Status Refresh(const std::string& /*path*/) { return absl::OkStatus(); }

  virtual absl::StatusOr<FileInfo> Stat(const std::string& path) = 0;
  // The names in a folder, sorted.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& folder) = 0;
  virtual absl::StatusOr<std::unique_ptr<ReadFile>> Open(const std::string& path) = 0;

  // Makes a new file that will hold at least `size` bytes, and any folders above it. The path must
  // be free: a file system says AlreadyExists, and an object store does not look.
  virtual absl::StatusOr<std::unique_ptr<WriteFile>> Create(const std::string& path,
                                                            int64_t size) = 0;

  // Gives `heir` the permissions and the group of `predecessor`, if the store has those.
  virtual void InheritAccess(const std::string& /*heir*/, const std::string& /*predecessor*/) {}

  // Makes an empty file, unless the path is taken, and any folders above it.
  virtual absl::Status Touch(const std::string& path) = 0;

  // Makes `ticket`, a small file that is the right to publish `path`, in the same folder, once.
  virtual absl::Status Issue(const std::string& ticket, const std::string& /*path*/) {
    return Touch(ticket);
  }
  // Replaces a ticket, or a published file, with a tombstone, which is there by the time that the
  // other is gone. NotFound if that was absent.
  virtual absl::Status Retire(const std::string& path, const std::string& tombstone) {
    return Rename(path, tombstone);
  }

  // Turns `ticket` into the file `path` with these contents, in one step: readers, and a crash, see
  // the old file or the new one. Whoever retires the ticket first makes this fail, with NotFound.
  //
  // Files of the folder that were finished before become durable first. On success the new file is
  // durable. After an error either file may be there, and so may the ticket.
  virtual absl::Status Publish(const std::string& ticket, const std::string& path,
                               std::string_view contents, IfExists if_exists) = 0;

  // As Publish, for a finished file, or for a synced folder of them, which cannot replace anything.
  // An object store moves only files, by copying them.
  virtual absl::Status Place(const std::string& from, const std::string& to,
                             IfExists if_exists) = 0;
  // Gives each of two files or folders the other's name, in one step. Unimplemented where that
  // cannot be done.
  virtual absl::Status Swap(const std::string& first, const std::string& second) = 0;

  // In one step, replacing any file at `to`. Unimplemented in an object store.
  virtual absl::Status Rename(const std::string& from, const std::string& to) = 0;
  // Removing a file that is absent succeeds.
  virtual absl::Status Remove(const std::string& path) = 0;
  // Only if it is empty. Otherwise, or if it is absent, this does nothing and succeeds.
  virtual absl::Status RemoveFolder(const std::string& folder) = 0;

  // Unfinished files of an object store take room, and are in no listing. This ends those anywhere
  // under `folder` that `is_abandoned` accepts, given the rest of their paths.
  using UploadFilter = absl::FunctionRef<absl::StatusOr<bool>(const std::string&)>;
  virtual absl::Status AbortUploads(const std::string& /*folder*/, UploadFilter /*is_abandoned*/) {
    return absl::OkStatus();
  }

  // Until this is called, a crash may undo any of the changes to a folder's names.
  virtual absl::Status Sync(const std::string& folder) = 0;

  // Makes `path` a symbolic link. Unimplemented where there are none.
  virtual absl::Status Link(const std::string& target, const std::string& path) = 0;
  // What a symbolic link holds. Empty for anything else that is there, and always in an object
  // store.
  virtual absl::StatusOr<std::string> ReadLink(const std::string& path) = 0;
};

}  // namespace shardkeep
