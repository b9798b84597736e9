// The run folders of other trainers: finding their checkpoints (other_runs.cc), and telling which
// is the newest (other_runs_order.cc). RunSurvey weighs the result against a Checkpointer's own.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/storage/run/foreign_checkpoint.h"
#include "shardkeep/storage/run/foreign_pointers.h"

namespace shardkeep {

struct ForeignRun {
  // In the order of their progress.
  std::vector<ForeignCheckpoint> checkpoints;
  // Its `file` is empty if there is none.
  RunPointer pointer;
};

// Opens each checkpoint in `root` and in the subfolders that trainers use. `names` are those of
// `root`, without the folders of a Checkpointer.
absl::StatusOr<ForeignRun> FindForeignRun(const Location& root,
                                          const std::vector<std::string>& names);

// Null if the run has no finished checkpoint, or none of `step`. An error, with the candidates, if
// the evidence conflicts or the newest may be one that cannot be read.
absl::StatusOr<const ForeignCheckpoint*> NewestForeign(const ForeignRun& run,
                                                       std::optional<int64_t> step);

// Whether the names of the folder itself, and of its numbered subfolders, are those of such a run.
absl::StatusOr<bool> LooksLikeForeignRun(const Location& folder,
                                         const std::vector<std::string>& names);

}  // namespace shardkeep
