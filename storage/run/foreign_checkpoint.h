// One checkpoint of another trainer's run, and what its name and its contents say about it.
// FindForeignRun and SearchFolder collect these, and NewestForeign and RunSurvey compare them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardkeep/storage/run/saved_progress.h"

namespace shardkeep {

// The name of a checkpoint that is the run folder itself.
inline constexpr char kRunItself[] = ".";

// Returns the location of the checkpoint `name` of the run folder `root`.
inline Location MemberOf(const Location& root, const std::string& name) {
  return name == kRunItself ? root : root / name;
}

// A checkpoint that no Checkpointer saved directly in this run folder. Its progress comes from its
// saved counters if it could be opened, and otherwise from its name.
struct ForeignCheckpoint : SavedProgress {
  // Returns whether the checkpoint holds training state, and not only weights.
  bool has_state() const { return has_counter || has_optimizer; }

  CheckpointInfo info;
  // Why the checkpoint cannot be read, if it is damaged. Otherwise OK.
  absl::Status fault;
  // The checkpoint's run record, if a Checkpointer saved it and it was copied here or lies in a
  // subfolder.
  std::optional<RunRecord> record;
  // The N of the Lightning folder version_N that holds the checkpoint. N rises with each job.
  std::optional<int64_t> job;
  // Whether the checkpoint holds a trainer's state under a name such as teacher.pt, and so may be
  // another run's.
  bool is_vague = false;
  // SampleHashOf the checkpoint. Computed only if its progress ties with another checkpoint's.
  std::optional<uint64_t> sample_hash;
  // When the file or folder was last changed, in nanoseconds since 1970, or 0 if that is unknown.
  int64_t written = 0;
};

// In the next two functions, `name` is the checkpoint's path relative to `root`.

// Opens the checkpoint and reads its progress. If that fails, the result is marked as damaged.
ForeignCheckpoint ExamineForeign(const Location& root, const std::string& name);
// Describes the checkpoint from its name alone, and marks it as unfinished.
ForeignCheckpoint ForeignByName(const Location& root, const std::string& name);
// Returns `other`, marked as damaged because of `fault`.
ForeignCheckpoint Faulty(ForeignCheckpoint other, absl::Status fault);

}  // namespace shardkeep
