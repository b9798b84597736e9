// Looks for signs that a folder of DCP's per-rank safetensors lacks a rank's file. AddHuggingFace
// calls it after adding such files.
//
// Those files record where a chunk lies, but neither the shape of its tensor nor the number of
// ranks. Without the last rank's file, every tensor would just be smaller.
#pragma once

#include <string>
#include <vector>

#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// Returns DataLoss, with the evidence, if the file names or config.json show that a rank's file is
// missing. `names` is the sorted listing of the checkpoint's folder.
absl::Status CheckNoRankIsMissing(const CheckpointReader& checkpoint,
                                  const std::vector<std::string>& names);

}  // namespace shardkeep
