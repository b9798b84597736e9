// The operations of S3's API that store.cc and upload_file.cc use, one function for each. A retry
// may deliver any request twice. The functions return the errors that Client lists.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardkeep/planner/box.h"
#include "shardkeep/storage/stores/object_store.h"
#include "shardkeep/storage/stores/s3/client.h"

namespace shardkeep::s3 {

// Returns an object's size, version and stamp, with its first few kilobytes.
absl::StatusOr<ObjectStore::Object> PeekObject(Client& client, const std::string& url);
// Fills `out` from `offset` of an object. Returns NotFound if the object is gone, or is no longer
// of `version`.
absl::Status ReadObject(Client& client, const std::string& url, const std::string& version,
                        int64_t offset, std::span<std::byte> out);
absl::Status PutObject(Client& client, const std::string& url, std::span<const std::byte> data);
absl::Status DeleteObject(Client& client, const std::string& url);
// Returns the names in `folder`, under the contract of ObjectStore::Names.
absl::StatusOr<std::vector<std::string>> ListNames(Client& client, const std::string& folder,
                                                   bool just_one);

// A multipart upload.
struct Upload {
  std::string url;
  std::string id;
  // A random id, which the finished object carries in its metadata.
  std::string stamp;
};

absl::StatusOr<Upload> BeginUpload(Client& client, const std::string& url);
// Uploads `data` as part number `part`, counted from 0, and returns the part's ETag.
absl::StatusOr<std::string> UploadPart(Client& client, const Upload& upload, int64_t part,
                                       std::span<const std::byte> data);
// Has the store copy part number `part` from the object `source` at `url`, and returns the part's
// ETag. The source must not be replaced meanwhile, since R2 takes no condition on it.
absl::StatusOr<std::string> CopyPart(Client& client, const Upload& upload, int64_t part,
                                     const std::string& url, const ObjectStore::Object& source,
                                     int64_t part_size);
// Like CopyPart, but downloads the bytes and uploads them again.
absl::StatusOr<std::string> ResendPart(Client& client, const Upload& upload, int64_t part,
                                       const std::string& url, const ObjectStore::Object& source,
                                       int64_t part_size);
// Turns the upload into an object, given the ETags of its parts. Returns NotFound if the upload was
// aborted. Returns AlreadyExists only from a store that has conditional writes. Even after success,
// the key may hold the object of a write that began after the upload did.
absl::Status CompleteUpload(Client& client, const Upload& upload,
                            const std::vector<std::string>& tags, IfExists if_exists);
// Returns whether the object at the upload's URL came from this upload, judging by its stamp.
absl::StatusOr<bool> HasLanded(Client& client, const Upload& upload);
// Like HasLanded, but polls for about two seconds, since a store may forget an upload a moment
// before it shows the object.
absl::StatusOr<bool> AwaitLanding(Client& client, const Upload& upload);
// Aborts an upload. For one that is already completed or aborted, some stores return NotFound,
// while Amazon and MinIO report success.
absl::Status AbortUpload(Client& client, const Upload& upload);
// Returns the unfinished uploads anywhere under `folder`, without their stamps.
absl::StatusOr<std::vector<Upload>> ListUploads(Client& client, const std::string& folder);

}  // namespace shardkeep::s3
