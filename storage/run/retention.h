// Which checkpoints a Retention keeps. A job's pruning and the `prune` command both ask here.
#pragma once

#include <vector>

#include "shardkeep/storage/run.h"

namespace shardkeep {

// Both lists are oldest first, and point into the list that was judged.
struct Verdict {
  std::vector<const CheckpointInfo*> kept;
  std::vector<const CheckpointInfo*> rejected;
};

// Applies the rules to the committed checkpoints that `newest` replaces, itself among them. The
// others are in neither list. `checkpoints` are in the order of their sequence numbers.
Verdict Judge(const Retention& retention, const RunRecord& newest,
              const std::vector<CheckpointInfo>& checkpoints);

}  // namespace shardkeep
