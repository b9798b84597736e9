// The interface to where checkpoints are kept: the one seam between Shardkeep and a file system or
// an object store. storage/ and dcp/pipeline/ read and write checkpoints through it, reaching it by
// Location::store(). storage/stores/ and python/binding/fsspec_store.cc implement it.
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

// I/O can bypass the page cache where its file offset and its memory address are multiples of this.
inline constexpr int64_t kIoAlignment = 4096;

// A hint for whether data should pass through the operating system's cache.
enum class Caching : uint8_t { kUse, kBypass };

// A file that is open for reading.
class ReadFile {
 public:
  virtual ~ReadFile() = default;

  virtual int64_t size() const = 0;
  // Returns a text that differs for a later file of the same path, and that changes when this file
  // is written again in place. Empty if the store cannot tell.
  virtual std::string version() const { return ""; }
  // Returns a text that identifies the file across ranks. Ranks that get the same text have opened
  // one file, and not two files of one path.
  virtual std::string identity() const { return version(); }
  // Fills all of `out` with the bytes from `offset`. Returns DataLoss if the file ends too soon, or
  // if it is an object that has been removed or replaced since it was opened.
  virtual absl::Status ReadAt(int64_t offset, std::span<std::byte> out, Caching caching) = 0;
  // Returns whether most of these bytes can be read without waiting for a device. Only a hint.
  virtual bool IsCached(int64_t offset, int64_t size) = 0;
};

// A file that is open for writing. If the object is destroyed without a successful Finish, the
// file's contents are unspecified.
class WriteFile {
 public:
  virtual ~WriteFile() = default;

  // Writes `data` at `offset`. Writes may come in any order, and at the same time, unless
  // Store::WritingOf says otherwise. They must not overlap, and must leave no gaps by the time of
  // Finish.
  virtual absl::Status WriteAt(int64_t offset, std::span<const std::byte> data) = 0;
  // Makes the contents durable. The name is made durable by the next Publish or Sync of its folder.
  virtual absl::Status Finish() = 0;
  // Returns whether a write is only a copy into memory, one at a time, with no device to keep busy,
  // as on tmpfs. Only a hint.
  virtual bool IsInMemory() const { return false; }
  // Returns the file's first bytes as memory, if it has any such. Bytes that are put there must
  // still be passed to WriteAt, which then has nothing to copy.
  virtual std::span<std::byte> Memory() { return {}; }
};

struct FileInfo {
  bool is_folder = false;
  int64_t size = 0;
  // The time of the last change, in nanoseconds since 1970. 0 if the store does not say.
  int64_t time = 0;
};

// A guarantee that a caller is about to rely on: see Store::Require.
enum class Need : uint8_t { kDurableWrites, kCurrentListings };

enum class IfExists : uint8_t { kFail, kReplace };

// How a store wants a file to be written.
struct Writing {
  // If not 0, the store sends the file in parts of this many bytes, and holds each part in memory
  // until it is complete.
  int64_t part_size = 0;
  // Whether each write must start where the last one ended.
  bool in_order = false;
};

// Stores and their files may be used from many threads. Every error names the path. NotFound means
// that the store answered and the path is absent; a failure to find out is another error.
class Store {
 public:
  virtual ~Store() = default;

  // Returns whether each call is a request to an object store. Such requests are slow to start, so
  // callers make few, and many at once. An object store has no links, and its folders are only the
  // common prefixes of paths.
  virtual bool HoldsObjects() const { return false; }
  // Returns how the store wants a file of the given size to be written.
  virtual Writing WritingOf(int64_t /*size*/) const { return {}; }

  // Returns an error for a path that cannot belong to this store.
  virtual absl::Status Validate(const std::string& /*path*/) const { return absl::OkStatus(); }
  // Returns one spelling for the many that a path has. Ranks compare their arguments by it.
  virtual std::string Normalize(const std::string& path) const = 0;
  // Returns `path` with its symbolic links resolved, as far as the path exists.
  virtual std::string Resolve(const std::string& path) const { return path; }
  // Returns an error if the store cannot give the needed guarantee at the path, as in a bucket that
  // is mounted as a folder. The path need not exist.
  virtual absl::Status Require(Need /*need*/, const std::string& /*path*/) const {
    return absl::OkStatus();
  }

  // Drops what this machine has cached of a file that another machine may have replaced, grown or
  // removed. Returns NotFound if doing so shows that the file is gone.
  virtual absl::Status Refresh(const std::string& /*path*/) { return absl::OkStatus(); }

  virtual absl::StatusOr<FileInfo> Stat(const std::string& path) = 0;
  // Returns the names in a folder, sorted.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& folder) = 0;
  virtual absl::StatusOr<std::unique_ptr<ReadFile>> Open(const std::string& path) = 0;

  // Creates a file that will hold at least `size` bytes, and any folders above it. The path must be
  // free: a file system returns AlreadyExists otherwise, but an object store does not check.
  virtual absl::StatusOr<std::unique_ptr<WriteFile>> Create(const std::string& path,
                                                            int64_t size) = 0;

  // Gives `heir` the permissions and the group of `predecessor`, if the store has those.
  virtual void InheritAccess(const std::string& /*heir*/, const std::string& /*predecessor*/) {}

  // Creates a folder that only its owner can enter, unless the path is taken. The folder above it
  // must exist.
  virtual absl::Status MakePrivateFolder(const std::string& /*folder*/) { return absl::OkStatus(); }
  // Takes all rights to a file or a folder from everybody but its owner. Returns an error if it is
  // a link, or another user's.
  virtual absl::Status MakePrivate(const std::string& /*path*/) { return absl::OkStatus(); }
  // Returns whether `folder` is on tmpfs, so that a MappedFile can be made in it.
  virtual bool CanMap(const std::string& /*folder*/) const { return false; }

  // Creates an empty file, and any folders above it. Succeeds without a change if the path is
  // taken.
  virtual absl::Status Touch(const std::string& path) = 0;

  // Creates `ticket`, a small file that gives the right to Publish `path`, in the same folder,
  // once.
  virtual absl::Status Issue(const std::string& ticket, const std::string& /*path*/) {
    return Touch(ticket);
  }
  // Replaces `path`, a ticket or a published file, with `tombstone`. The tombstone exists by the
  // time that `path` is gone. Returns NotFound if `path` was absent.
  virtual absl::Status Retire(const std::string& path, const std::string& tombstone) {
    return Rename(path, tombstone);
  }

  // Turns `ticket` into the file `path` with these contents, in one step: readers, and a crash, see
  // the old file or the new one. Returns NotFound if someone has retired the ticket first.
  //
  // Files of the folder that were finished before the call become durable first. On success the new
  // file is durable. After an error either file may be there, and so may the ticket.
  virtual absl::Status Publish(const std::string& ticket, const std::string& path,
                               std::string_view contents, IfExists if_exists) = 0;

  // Moves `from` to `to` in one step and durably, as Publish does. `from` is a finished file, or a
  // synced folder of finished files; a folder cannot replace anything. An object store moves only
  // files, by copying them.
  virtual absl::Status Place(const std::string& from, const std::string& to,
                             IfExists if_exists) = 0;
  // Gives each of two files or folders the other's name, in one step. Returns Unimplemented where
  // the store cannot do that.
  virtual absl::Status Swap(const std::string& first, const std::string& second) = 0;

  // Returns whether Share is worth trying.
  virtual bool CanShare() const { return false; }
  // Gives the bytes of the finished file `from` the further path `to`, which must be free, without
  // moving them through this process: by a hard link, or a copy within an object store. The new
  // file is as durable as a finished one, and outlives `from`. Returns Unimplemented where the
  // store cannot do that. After any other error, `to` may exist.
  virtual absl::Status Share(const std::string& /*from*/, const std::string& /*to*/) {
    return absl::UnimplementedError("the store can neither link nor copy files");
  }

  // Renames `from` in one step, replacing any file at `to`. Returns Unimplemented in an object
  // store.
  virtual absl::Status Rename(const std::string& from, const std::string& to) = 0;
  // Removes a file. Succeeds if the file is absent.
  virtual absl::Status Remove(const std::string& path) = 0;
  // Removes `folder` if it is empty. Does nothing, and succeeds, if it is not empty or is absent.
  virtual absl::Status RemoveFolder(const std::string& folder) = 0;

  // Decides whether to abort an upload, given its path relative to the folder of AbortUploads.
  using UploadFilter = absl::FunctionRef<absl::StatusOr<bool>(const std::string&)>;
  // Aborts the unfinished uploads anywhere under a folder that the filter accepts. In an object
  // store such uploads take room, and are in no listing.
  virtual absl::Status AbortUploads(const std::string& /*folder*/, UploadFilter /*is_abandoned*/) {
    return absl::OkStatus();
  }

  // Makes the changes to the names in `folder` durable. Until then, a crash may undo any of them.
  // Given the path of a file, makes its contents durable.
  virtual absl::Status Sync(const std::string& folder) = 0;

  // Makes `path` a symbolic link to `target`. Returns Unimplemented if the store has no links.
  virtual absl::Status Link(const std::string& target, const std::string& path) = 0;
  // Returns the target of the symbolic link `path`. Returns an empty string if `path` exists and is
  // no link, and always in an object store.
  virtual absl::StatusOr<std::string> ReadLink(const std::string& path) = 0;
};

}  // namespace shardkeep
