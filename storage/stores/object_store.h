// The base class of object stores, which makes the files and folders of Store out of a few kinds of
// request. The S3 store (s3/store.cc) and the fsspec store (python/binding/fsspec_store.cc) derive
// from it.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "shardkeep/storage/store.h"

namespace shardkeep {

// A store whose paths are URLs. A shared_ptr must own it, because its open files share ownership.
class ObjectStore : public Store, public std::enable_shared_from_this<ObjectStore> {
 public:
  // What one request tells about an object.
  struct Object {
    int64_t size = 0;
    // A text, such as an ETag, that changes when the object is replaced. Empty if the store has
    // none.
    std::string version;
    // The object's first bytes, if they came with the answer.
    std::string start;
    // The random id with which the object's writer marked it, to recognise it later. May be empty.
    std::string stamp;
  };

  bool HoldsObjects() const final { return true; }
  std::string Normalize(const std::string& path) const final;

  absl::StatusOr<FileInfo> Stat(const std::string& path) final;
  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) final;
  absl::StatusOr<std::unique_ptr<ReadFile>> Open(const std::string& path) final;
  absl::Status Touch(const std::string& path) final;
  absl::Status Retire(const std::string& path, const std::string& tombstone) override;

  absl::Status Swap(const std::string& first, const std::string& second) final;
  absl::Status Rename(const std::string& from, const std::string& to) final;
  absl::Status Link(const std::string& target, const std::string& path) final;
  absl::StatusOr<std::string> ReadLink(const std::string& /*path*/) final { return ""; }
  absl::Status RemoveFolder(const std::string& /*folder*/) override { return absl::OkStatus(); }
  // Sync has nothing to do: what an object store has acknowledged is durable.
  absl::Status Sync(const std::string& /*folder*/) final { return absl::OkStatus(); }

 protected:
  // The functions below take normalized paths. Peek returns what is known of the object at `path`,
  // or NotFound.

  virtual absl::StatusOr<Object> Peek(const std::string& path) = 0;
  // Fills `out` from `offset` of the object's `version`. Returns NotFound if that version is gone.
  virtual absl::Status Read(const std::string& path, const std::string& version, int64_t offset,
                            std::span<std::byte> out) = 0;
  // Returns the names that follow "folder/", in any order, and perhaps repeated or empty. The list
  // is empty if there is no such folder. With `just_one`, the listing may stop at the first name.
  virtual absl::StatusOr<std::vector<std::string>> Names(const std::string& folder,
                                                         bool just_one) = 0;
  // Writes a whole object, replacing any at `path`.
  virtual absl::Status Put(const std::string& path, std::span<const std::byte> data) = 0;
  // If the object is a ticket, makes sure that any Publish that has begun with it has ended, one
  // way or the other. Retire calls this before it writes the tombstone.
  virtual absl::Status Revoke(const std::string& path, const Object& object) = 0;

  // Returns AlreadyExists if `if_exists` is kFail and an object is at `path`.
  absl::Status CheckFree(const std::string& path, IfExists if_exists);

  // Returns whether the store itself refuses to create a file under another file's path, so that
  // CheckAbove need not look.
  virtual bool HasFolders() const { return false; }
  // Returns AlreadyExists if an object has the name of a folder above the folder of `path`, since
  // readers would find that object and not the folder. `meanwhile` is a request that runs beside
  // the check, so that the check takes no time of its own; its error is returned too.
  absl::Status CheckAbove(const std::string& path, absl::FunctionRef<absl::Status()> meanwhile);

 private:
  class File;
  struct Block {
    uint64_t file = 0;
    int64_t offset = 0;
    std::shared_ptr<const std::string> bytes;
  };

  // A cache of the blocks around the latest small reads, the most recent first.
  std::mutex blocks_mutex_;
  std::list<Block> blocks_;
};

}  // namespace shardkeep
