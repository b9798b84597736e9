// Reading the folders of torch.distributed.checkpoint.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// .metadata, or what a rank writes in its place if it saves without collectives.
bool IsDcpMetadata(const std::string& name);

// `names` are those of the folder's files.
absl::Status AddDcp(ForeignReader& checkpoint, const std::vector<std::string>& names,
                    const Path& base);

// The .metadata of a Shardkeep checkpoint that stands in for DCP's: a pickle that calls nothing,
// and fails with this sentence when DCP loads it.
inline constexpr std::string_view kDcpStandIn =
    "cbuiltins\nThis checkpoint was saved by Shardkeep. Load it with `import shardkeep.compat as "
    "dcp`, or run `shardkeep convert --to dcp`\n.";
inline constexpr char kMetadataName[] = ".metadata";

}  // namespace shardkeep
