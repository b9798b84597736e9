// Reading the folders of torch.distributed.checkpoint.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardkeep/storage/formats/foreign.h"

namespace shardkeep {

// .metadata, or what a rank writes in its place if it saves without collectives.
bool IsDcpMetadata(const std::string& name);

// `names` are those of the folder's files.
absl::Status AddDcp(Foreign& checkpoint, const std::vector<std::string>& names, const Path& base);
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenDcp(const Location& folder,
                                                    const std::vector<std::string>& names);

}  // namespace shardkeep
