// The checkpoints of a run folder, which a Checkpointer writes. These calls involve no other rank,
// and are safe while a job is saving there.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

// What a trainer says about a checkpoint.
struct Label {
  int64_t step = 0;
  std::optional<int64_t> epoch;
  std::string tag;
  std::map<std::string, double> metrics;
};

// Internal. Which other checkpoints one has seen, continues and gives up. proto/index.proto
// describes the fields.
struct Ancestry {
  struct Kinship {
    int64_t seen = 0;
    int64_t continued = 0;
    int64_t given_up = 0;
  };

  uint64_t job = 0;
  std::map<uint64_t, Kinship> kin;
  std::optional<int64_t> foreign_step;
  std::vector<uint64_t> cleared;
};

// What a checkpoint's index says about its place in a run.
struct RunRecord {
  Label label;
  // Rises with each commit, from 1. Two jobs that run at once may use the same numbers.
  int64_t sequence = 0;
  // The name of the checkpoint that the job had last resumed from or saved, if any.
  std::string parent;
  // Of the commit, in seconds since 1970.
  int64_t time = 0;
  Ancestry ancestry;
};

enum class Condition : uint8_t {
  kCommitted,
  // Its index is damaged or missing, or a resume found damage in it.
  kDamaged,
  // A save that is under way or was interrupted, or what is left of a removal.
  kUnfinished,
};

// "committed", "damaged" or "unfinished".
std::string ToString(Condition condition);

// Without a sound index, the sequence is 0, and the rest of the record has only the step. The
// sequence is 0 too for a checkpoint that no Checkpointer of this run folder saved.
struct CheckpointInfo : RunRecord {
  // The path of its folder or file, from the run folder.
  std::string name;
  // "native", "safetensors", "hf", "torch" or "dcp". Empty if that is not known.
  std::string format = "native";
  Condition condition = Condition::kUnfinished;
  // What is wrong with a damaged one.
  std::string damage;
  int64_t bytes = 0;
  bool pinned = false;
};

// The checkpoints of Checkpointers and of other trainers, oldest first, so that a resume takes the
// last one that is committed. NotFound if there is no such folder.
absl::StatusOr<std::vector<CheckpointInfo>> ListCheckpoints(const Location& root);

// A checkpoint stays if any rule that is given keeps it, and so do the newest, the pinned and the
// damaged. With no rule, all stay. Damaged ones count for no rule. The rules apply to each history
// by itself: a checkpoint goes only if a newer one was trained on from it, or rolled it back.
struct Retention {
  // The newest checkpoint of each of this many steps, from the newest backwards.
  std::optional<int> keep_last;
  // The newest checkpoint of each step that is a multiple of this.
  std::optional<int64_t> keep_every;
  // This many with the lowest `metric`, or the highest. Of equals, the newer is better.
  std::optional<int> keep_best;
  std::string metric;  // Prune refuses one that no checkpoint has.
  bool higher_is_better = false;

  absl::Status Validate() const;
};

struct PruneOptions {
  // Also clear away unfinished saves. One that is still under way then fails.
  bool unfinished = false;
  // Only say what would go.
  bool dry_run = false;
};

// Removes the checkpoints that `retention` does not keep, and returns them. It removes no file that
// Shardkeep did not write. After an error or a crash, each is whole or no longer a checkpoint.
absl::StatusOr<std::vector<CheckpointInfo>> Prune(const Location& root, const Retention& retention,
                                                  const PruneOptions& options = {});

}  // namespace shardkeep
