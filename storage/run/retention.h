// Decides which checkpoints a Retention keeps, and removes nothing. Lineage::Prune calls it for a
// running job, and RunFolder::Prune for the `prune` command.
#pragma once

#include <vector>

#include "shardkeep/storage/run.h"

namespace shardkeep {

// The result of Judge. Both lists are oldest first, and point into the vector that was judged.
struct Verdict {
  std::vector<const CheckpointInfo*> kept;
  std::vector<const CheckpointInfo*> rejected;
};

// Applies `retention` to the committed checkpoints that `newest` replaces, with `newest` itself
// among them. The other checkpoints are in neither list. `checkpoints` must be in the order of
// their sequence numbers.
Verdict Judge(const Retention& retention, const RunRecord& newest,
              const std::vector<CheckpointInfo>& checkpoints);

}  // namespace shardkeep
