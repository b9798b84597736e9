// Writes an S3 object in parts, as its bytes arrive. The S3 store's Create returns such a file.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "shardkeep/storage/store.h"
#include "shardkeep/storage/stores/s3/client.h"

namespace shardkeep::s3 {

// Returns the part size for an object of `size` bytes plus a trailer: 8 MiB, unless that would need
// too many parts.
int64_t PartSize(int64_t size);

// Returns a file that becomes the object at `url`. The write that completes a part sends that part.
// An object of less than one part takes a single request. The upload is aborted if the file is
// destroyed unfinished.
std::unique_ptr<WriteFile> MakeUploadFile(std::shared_ptr<Client> client, std::string url,
                                          int64_t size);

}  // namespace shardkeep::s3
