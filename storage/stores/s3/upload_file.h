// Writing an object in parts, as its bytes arrive.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "shardkeep/storage/store.h"
#include "shardkeep/storage/stores/s3/client.h"

namespace shardkeep::s3 {

// For an object of this size and a trailer: 8 MiB, unless that would need too many parts.
int64_t PartSize(int64_t size);

// The write that completes a part sends it. An object of less than a part takes one request. The
// upload is aborted if the file is destroyed unfinished.
std::unique_ptr<WriteFile> MakeUploadFile(std::shared_ptr<Client> client, std::string url,
                                          int64_t size);

}  // namespace shardkeep::s3
