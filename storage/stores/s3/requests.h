// The operations of S3 that a store uses. Each may be made twice, and has the errors of a Client.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardkeep/planner/box.h"
#include "shardkeep/storage/stores/object_store.h"
#include "shardkeep/storage/stores/s3/client.h"

namespace shardkeep::s3 {

// With its first few kilobytes.
absl::StatusOr<ObjectStore::Object> PeekObject(Client& client, const std::string& url);
absl::Status ReadObject(Client& client, const std::string& url, const std::string& version,
                        int64_t offset, std::span<std::byte> out);
absl::Status PutObject(Client& client, const std::string& url, std::span<const std::byte> data);
absl::Status DeleteObject(Client& client, const std::string& url);
// As ObjectStore::Names.
absl::StatusOr<std::vector<std::string>> ListNames(Client& client, const std::string& folder,
                                                   bool just_one);

// A multipart upload.
struct Upload {
  std::string url;
  std::string id;
  // That of the object that it becomes.
  std::string stamp;
};

absl::StatusOr<Upload> BeginUpload(Client& client, const std::string& url);
// Parts count from 0. These return the part's ETag.
absl::StatusOr<std::string> UploadPart(Client& client, const Upload& upload, int64_t part,
                                       std::span<const std::byte> data);
// The source must not be replaced meanwhile, since R2 takes no condition on it.
absl::StatusOr<std::string> CopyPart(Client& client, const Upload& upload, int64_t part,
                                     const std::string& url, const ObjectStore::Object& source,
                                     int64_t part_size);
// As CopyPart, by way of this machine's memory.
absl::StatusOr<std::string> ResendPart(Client& client, const Upload& upload, int64_t part,
                                       const std::string& url, const ObjectStore::Object& source,
                                       int64_t part_size);
// NotFound if it was aborted. AlreadyExists only from a store that has conditional writes.
// Success may leave the key to a write that began after the upload did.
absl::Status CompleteUpload(Client& client, const Upload& upload,
                            const std::vector<std::string>& tags, IfExists if_exists);
// Whether the object at its URL is what it became.
absl::StatusOr<bool> HasLanded(Client& client, const Upload& upload);
// A store may forget an upload a moment before it shows the object, so this waits a little.
absl::StatusOr<bool> AwaitLanding(Client& client, const Upload& upload);
// If it had been completed or aborted, some stores say NotFound. Amazon and MinIO report success.
absl::Status AbortUpload(Client& client, const Upload& upload);
// Those anywhere under a folder, without their stamps.
absl::StatusOr<std::vector<Upload>> ListUploads(Client& client, const std::string& folder);

}  // namespace shardkeep::s3
