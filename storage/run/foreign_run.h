// The run folders of other trainers: finding their checkpoints (foreign_run.cc), and telling which
// is the newest (foreign_run_order.cc). RunSurvey weighs the result against a Checkpointer's own
// checkpoints, and a plain save asks LooksLikeForeignRun before it writes into a folder.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/storage/run/foreign_checkpoint.h"
#include "shardkeep/storage/run/foreign_pointers.h"

namespace shardkeep {

struct ForeignRun {
  // The run's checkpoints, ordered by progress.
  std::vector<ForeignCheckpoint> checkpoints;
  // The run's pointer to its newest checkpoint. `pointer.file` is empty if there is none.
  RunPointer pointer;
};

// Finds and opens each checkpoint in `root` and in the subfolders that trainers use, such as
// checkpoints/. `names` is the listing of `root`, without the folders that a Checkpointer made.
absl::StatusOr<ForeignRun> FindForeignRun(const Location& root,
                                          const std::vector<std::string>& names);

// Returns the newest checkpoint of `run`, or the newest of `step` if that is given. The result
// points into `run`, and is null if there is no such finished checkpoint. Returns an error that
// lists the possible choices if the evidence conflicts, or if the newest may be one that cannot be
// read.
absl::StatusOr<const ForeignCheckpoint*> NewestForeign(const ForeignRun& run,
                                                       std::optional<int64_t> step);

// Returns whether `folder` looks like another trainer's run, judging by its listing `names` and by
// the listings of its numbered subfolders.
absl::StatusOr<bool> LooksLikeForeignRun(const Location& folder,
                                         const std::vector<std::string>& names);

}  // namespace shardkeep
