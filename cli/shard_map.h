// Draws which rank wrote which part of a tensor. RunInspect calls it for `inspect --map`.
#pragma once

#include <string>

#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep::cli {

// Returns the map of a tensor entry as text: a heading, a grid over the first two dimensions that
// are cut, and a line for each rank. An empty tensor, or one for which IsPlacedByFile holds, gets
// only the heading.
std::string DrawShardMap(const CheckpointReader& checkpoint, int entry);

}  // namespace shardkeep::cli
