// A *promotion* writes a checkpoint of the local tier into the run folder. It is an ordinary save,
// incremental too, whose bytes come from the nodes' files. LocalTier runs each on the Promoter.
#pragma once

#include "shardkeep/dcp/save/save.h"
#include "shardkeep/dcp/tier/local_checkpoint.h"

namespace shardkeep {

// Collective. Saves `checkpoint` to the destination of `call`. With `from_any`, the files are first
// checked, and each is taken from any rank with a sound copy. Otherwise each rank supplies the
// files that it wrote. Returns DataLoss, and commits nothing, if a file turns out to be damaged.
absl::StatusOr<SaveReport> Promote(Operation& operation, const LocalCheckpoint& checkpoint,
                                   SaveCall call, bool from_any);

}  // namespace shardkeep
