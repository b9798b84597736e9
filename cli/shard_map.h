// `inspect --map`: which rank wrote which part of a tensor.
#pragma once

#include <string>

#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep::cli {

// A grid over the first two dimensions that are cut, and a line for each rank.
std::string DrawShardMap(const CheckpointReader& checkpoint, int entry);

}  // namespace shardkeep::cli
