// Looks for signs that a folder of DCP's per-rank safetensors lacks a rank's file.
//
// Those files record where a chunk lies, but neither the shape of its tensor nor the number of
// ranks. Without the last rank's file, every tensor would just be smaller.
#pragma once

#include <string>
#include <vector>

#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// `names` are the folder's. DataLoss, with the sign, if there is one.
absl::Status CheckNoRankIsMissing(const CheckpointReader& checkpoint,
                                  const std::vector<std::string>& names);

}  // namespace shardkeep
