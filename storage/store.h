// Where checkpoints are kept: the one seam between Shardkeep and a file system.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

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
  // Fills all of `out`. A file that ends too soon is DataLoss.
  virtual absl::Status ReadAt(int64_t offset, std::span<std::byte> out, Caching caching) = 0;
  // Advice: whether most of these bytes can be read without waiting for a device.
  virtual bool IsCached(int64_t offset, int64_t size) = 0;
};

// A file that is destroyed without a successful Finish has unspecified contents.
class WriteFile {
 public:
  virtual ~WriteFile() = default;

  // Writes may come in any order, and at the same time, but must not overlap.
  virtual absl::Status WriteAt(int64_t offset, std::span<const std::byte> data) = 0;
  // Makes the contents durable. The name is made durable by the next Publish or Sync of its folder.
  virtual absl::Status Finish() = 0;
};

struct FileInfo {
  bool is_folder = false;
  int64_t size = 0;
};

enum class IfExists : uint8_t { kFail, kReplace };

// Stores and their files may be used from many threads. Every error names the path. NotFound means
// that the store answered and the path is absent; a failure to find out is another error.
class Store {
 public:
  virtual ~Store() = default;

  // One spelling for the many that a path has, by which ranks compare their arguments.
  virtual std::string Normalize(const std::string& path) const = 0;

  virtual absl::StatusOr<FileInfo> Stat(const std::string& path) = 0;
  // The names in a folder, sorted.
  virtual absl::StatusOr<std::vector<std::string>> List(const std::string& folder) = 0;
  virtual absl::StatusOr<std::unique_ptr<ReadFile>> Open(const std::string& path) = 0;

  // Makes a new file that will hold at least `size` bytes, and any folders above it. AlreadyExists
  // if the path is taken.
  virtual absl::StatusOr<std::unique_ptr<WriteFile>> Create(const std::string& path,
                                                            int64_t size) = 0;

  // Makes an empty file, unless the path is taken, and any folders above it.
  virtual absl::Status Touch(const std::string& path) = 0;

  // Turns `ticket`, an empty file of the same folder, into the file `path` with these contents, in
  // one step: readers, and a crash, see the old file or the new one. So whoever renames the ticket
  // first makes this fail, with NotFound.
  //
  // Files of the folder that were finished before become durable first. On success the new file is
  // durable. After an error either file may be there, and so may the ticket.
  virtual absl::Status Publish(const std::string& ticket, const std::string& path,
                               std::string_view contents, IfExists if_exists) = 0;

  // As Publish, for a finished file, or for a synced folder of them, which cannot replace anything.
  virtual absl::Status Place(const std::string& from, const std::string& to,
                             IfExists if_exists) = 0;
  // Gives each of two files or folders the other's name, in one step. Unimplemented where that
  // cannot be done.
  virtual absl::Status Swap(const std::string& first, const std::string& second) = 0;

  // In one step, replacing any file at `to`.
  virtual absl::Status Rename(const std::string& from, const std::string& to) = 0;
  // Removing a file that is absent succeeds.
  virtual absl::Status Remove(const std::string& path) = 0;
  // Only if it is empty. Otherwise, or if it is absent, this does nothing and succeeds.
  virtual absl::Status RemoveFolder(const std::string& folder) = 0;

  // Until this is called, a crash may undo any of the changes to a folder's names.
  virtual absl::Status Sync(const std::string& folder) = 0;

  // Makes `path` a symbolic link. Unimplemented where there are none.
  virtual absl::Status Link(const std::string& target, const std::string& path) = 0;
  // What a symbolic link holds. Empty for anything else that is there.
  virtual absl::StatusOr<std::string> ReadLink(const std::string& path) = 0;
};

}  // namespace shardkeep
