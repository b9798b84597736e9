// One checkpoint of another trainer's run, and what its name and its contents say about it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardkeep/storage/checkpoint_reader.h"
#include "shardkeep/storage/run/saved_progress.h"

namespace shardkeep {

// The name of a checkpoint that is the run folder itself.
inline constexpr char kRunItself[] = ".";

inline Location MemberOf(const Location& root, const std::string& name) {
  return name == kRunItself ? root : root / name;
}

// Its progress is from its counters if it could be opened, and else from its name.
struct ForeignCheckpoint : SavedProgress {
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

// In these, `name` is the checkpoint's path from `root`.

// Opens it.
ForeignCheckpoint ExamineForeign(const Location& root, const std::string& name);
// Goes by its name alone, and takes it to be unfinished.
ForeignCheckpoint ForeignByName(const Location& root, const std::string& name);
// The same checkpoint, marked as damaged.
ForeignCheckpoint Faulty(ForeignCheckpoint other, absl::Status fault);

}  // namespace shardkeep
