// Reads a folder of torch.distributed.checkpoint (DCP) into a ForeignReader.
// folders/trainer_parts.cc calls AddDcp. OpenCheckpoint and storage/destinations/ use the rest to
// recognise such folders.
#pragma once

#include <string>
#include <vector>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// Returns whether the name is .metadata, or one such as __0.metadata, which each rank writes in its
// place if DCP saves without collectives.
bool IsDcpMetadata(const std::string& name);

// Adds the DCP checkpoint in the reader's current folder, with its keys under `base`. `names` is
// that folder's listing.
absl::Status AddDcp(ForeignReader& checkpoint, const std::vector<std::string>& names,
                    const Path& base);

// The contents of .metadata in a native checkpoint that was saved in place of a DCP one. It is a
// pickle that calls nothing, and makes DCP's load fail with this sentence.
inline constexpr std::string_view kDcpStandIn =
    "cbuiltins\nThis checkpoint was saved by Shardkeep. Load it with `import shardkeep.compat as "
    "dcp`, or run `shardkeep convert --to dcp`\n.";
inline constexpr char kMetadataName[] = ".metadata";

}  // namespace shardkeep
