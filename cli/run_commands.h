// The subcommands of `shardkeep` that work on run folders: ls and prune. cli/main.cc calls them, on
// rank 0 only. Each prints its result and returns the process's exit status.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/storage/run.h"

namespace shardkeep::cli {

absl::StatusOr<int> RunLs(const Location& root, const std::optional<Location>& local, bool json);
absl::StatusOr<int> RunPrune(const Location& root, const Retention& retention,
                             const PruneOptions& options);

// Returns whether the checkpoint could be opened, so that its size and its label are known.
inline bool IsRead(const CheckpointInfo& info) {
  return info.sequence > 0 || info.condition == Condition::kCommitted;
}

}  // namespace shardkeep::cli
