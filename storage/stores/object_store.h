// What object stores have in common: folders and files, in terms of a few kinds of request.
#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "shardkeep/storage/store.h"

namespace shardkeep {

// Its paths are URLs. It must be owned by a shared_ptr, which its files share.
class ObjectStore : public Store, public std::enable_shared_from_this<ObjectStore> {
 public:
  struct Object {
    int64_t size = 0;
    // Changes when the object is replaced. Empty if the store has no such thing.
    std::string version;
    // Its first bytes, if they came with the answer.
    std::string start;
    // What its writer marked it with, to know it again.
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
  // What the store has acknowledged is durable.
  absl::Status Sync(const std::string& /*folder*/) final { return absl::OkStatus(); }

 protected:
  // These take normalized paths.

  virtual absl::StatusOr<Object> Peek(const std::string& path) = 0;
  // NotFound if that version is gone.
  virtual absl::Status Read(const std::string& path, const std::string& version, int64_t offset,
                            std::span<std::byte> out) = 0;
  // The names that follow "folder/", in any order, and perhaps repeated or empty. None if there is
  // no such folder. With `just_one` it may stop at the first.
  virtual absl::StatusOr<std::vector<std::string>> Names(const std::string& folder,
                                                         bool just_one) = 0;
  virtual absl::Status Put(const std::string& path, std::span<const std::byte> data) = 0;
  // If the object is a ticket, makes sure that a Publish that has begun with it has ended.
  virtual absl::Status Revoke(const std::string& path, const Object& object) = 0;

  // AlreadyExists if that is what `if_exists` asks for, and an object is there.
  absl::Status CheckFree(const std::string& path, IfExists if_exists);

  // Whether the store itself refuses to make a file under another.
  virtual bool HasFolders() const { return false; }
  // AlreadyExists if an object has the name of a folder above that of `path`, since readers would
  // find the object. `meanwhile` is a request that runs beside the check, which so takes no time.
  absl::Status CheckAbove(const std::string& path, absl::FunctionRef<absl::Status()> meanwhile);

 private:
  class File;
  struct Block {
    uint64_t file = 0;
    int64_t offset = 0;
    std::shared_ptr<const std::string> bytes;
  };

  // Around the latest small reads, the most recent first.
  std::mutex blocks_mutex_;
  std::list<Block> blocks_;
};

}  // namespace shardkeep
