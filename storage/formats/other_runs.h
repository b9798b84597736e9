// The run folders of other trainers: finding their checkpoints (other_runs.cc), and telling which
// is the newest (other_runs_order.cc). RunSurvey weighs the result against a Checkpointer's own.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/storage/checkpoint.h"
#include "shardkeep/storage/formats/saved_progress.h"

namespace shardkeep {

// The name of a checkpoint that is the run folder itself.
inline constexpr char kRunItself[] = ".";

inline Location MemberOf(const Location& root, const std::string& name) {
  return name == kRunItself ? root : root / name;
}

// Its progress is from its counters if it could be opened, and else from its name.
struct OtherCheckpoint : SavedProgress {
  // Whether it is more than weights.
  bool has_state() const { return has_counter || has_optimizer; }

  CheckpointInfo info;
  // Why it cannot be read, if it is damaged.
  absl::Status fault;
  // If a Checkpointer saved it, and it has been copied or lies in a subfolder.
  std::optional<RunRecord> record;
  // The N of Lightning's version_N, which rises with each job.
  std::optional<int64_t> job;
  // It holds a trainer's state under a name such as teacher.pt, and so may be another run's.
  bool is_vague = false;
  // As LikenessOf gives it. Only checkpoints that tie with another have one.
  std::optional<uint64_t> likeness;
  // In nanoseconds since 1970, or 0.
  int64_t written = 0;
};

struct OtherRun {
  // A file or a link that names the newest checkpoint.
  struct Pointer {
    std::string file;
    std::string target;
    int64_t written = 0;
    // Not OK if it leads nowhere.
    absl::Status fault;
  };

  // In the order of their progress.
  std::vector<OtherCheckpoint> checkpoints;
  // Its `file` is empty if there is none.
  Pointer pointer;
};

// Opens each checkpoint in `root` and in the subfolders that trainers use. `names` are those of
// `root`, without the folders of a Checkpointer.
absl::StatusOr<OtherRun> FindOtherRun(const Location& root, const std::vector<std::string>& names);

// Opens one, by its path from `root`.
OtherCheckpoint ExamineOther(const Location& root, const std::string& name);

// Null if the run has no finished checkpoint, or none of `step`. An error, with the candidates, if
// the evidence conflicts or the newest may be one that cannot be read.
absl::StatusOr<const OtherCheckpoint*> NewestOther(const OtherRun& run,
                                                   std::optional<int64_t> step);

// Whether the names of the folder itself, and of its numbered subfolders, are those of such a run.
absl::StatusOr<bool> LooksLikeOtherRun(const Location& folder,
                                       const std::vector<std::string>& names);

}  // namespace shardkeep
