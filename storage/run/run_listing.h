// Implements ListCheckpoints and Prune of storage/run.h, over a run folder and this node's part of
// its local tier. The `shardkeep` command calls ListRun for what it has to add to the list.
#pragma once

#include <optional>
#include <vector>

#include "shardkeep/storage/run.h"
#include "shardkeep/storage/run/tier_folder.h"

namespace shardkeep {

struct RunListing {
  // What ListCheckpoints returns.
  std::vector<CheckpointInfo> checkpoints;
  // The error that choosing the newest checkpoint would give, or OK.
  absl::Status doubt;
  // Set if the local tier may have checkpoints that the run folder lacks.
  std::optional<TierMark> tier;
};

absl::StatusOr<RunListing> ListRun(const Location& root, const std::optional<Location>& local);

// Adds to `checkpoints`, which are those of the run folder `root`, the ones that this node has in
// `folder`.
absl::Status AddLocalCheckpoints(const Location& root, const TierFolder& folder,
                                 std::vector<CheckpointInfo>& checkpoints);

}  // namespace shardkeep
