// Lists and prunes the checkpoints of a run folder, which a Checkpointer writes. These are public
// calls, which the `shardkeep` command and the Python package use too. They involve no other rank,
// and are safe while a job is saving to the run.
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

// Internal. Which other checkpoints the job of a checkpoint knew of (`seen`), was trained on from
// (`continued`), and abandoned by going back to an earlier step (`given_up`). RunRecord and Kinship
// in proto/index.proto describe the fields, and storage/run/ancestry.h compares them.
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
  // The sequence number, which rises with each commit, from 1. Two jobs that run at once may use
  // the same numbers.
  int64_t sequence = 0;
  // The name of the checkpoint that the job had last resumed from or saved, if any.
  std::string parent;
  // The time of the commit, in seconds since 1970.
  int64_t time = 0;
  Ancestry ancestry;
};

enum class Condition : uint8_t {
  kCommitted,
  // The checkpoint's index is damaged or missing, or a resume found damage in its data.
  kDamaged,
  // A save that is under way or was interrupted, or what is left of a removal.
  kUnfinished,
};

// Returns "committed", "damaged" or "unfinished".
std::string ToString(Condition condition);

// One checkpoint in the listing of a run. If its index cannot be read, the sequence is 0 and only
// the step of the RunRecord is filled in. The sequence is 0 too for a checkpoint that no
// Checkpointer of this run folder saved.
struct CheckpointInfo : RunRecord {
  // The path of the checkpoint's folder or file, relative to the run folder.
  std::string name;
  // The format: "native", "safetensors", "hf", "torch" or "dcp". Empty if it is not known.
  std::string format = "native";
  Condition condition = Condition::kUnfinished;
  // What is wrong with the checkpoint, if it is damaged.
  std::string damage;
  // The total size of the checkpoint's data files.
  int64_t bytes = 0;
  // How much of `bytes` the save took over from an earlier checkpoint, and so did not write.
  int64_t bytes_reused = 0;
  // Whether retention must keep the checkpoint.
  bool pinned = false;
  // Whether the checkpoint is in the local tier, and `name` is a folder there.
  bool local = false;
  // For a checkpoint of the local tier: whether its copy in the run folder is to be exported.
  bool exported = false;
};

// Returns the checkpoints that Checkpointers and other trainers have saved in `root`, oldest first,
// so that a resume takes the last one that is committed. Returns NotFound if there is no such
// folder. With `local`, the Checkpointer's option of that name, also returns the checkpoints of the
// local tier that this node has a part of.
absl::StatusOr<std::vector<CheckpointInfo>> ListCheckpoints(
    const Location& root, const std::optional<Location>& local = std::nullopt);

// The rules for which checkpoints of a run to keep. A checkpoint stays if any rule that is given
// keeps it, and so do the newest, the pinned and the damaged. With no rule, all stay. Damaged ones
// count for no rule. A checkpoint is removed only if a newer one was trained on from it, or comes
// from a job that gave it up by deliberately going back to an earlier step. So jobs that trained
// separately in one folder do not displace each other's checkpoints.
struct Retention {
  // Keeps the newest checkpoint of each of this many steps, from the newest backwards.
  std::optional<int> keep_last;
  // Keeps the newest checkpoint of each step that is a multiple of this number.
  std::optional<int64_t> keep_every;
  // Keeps this many checkpoints with the lowest `metric`, or the highest if `higher_is_better`. Of
  // two with equal values, the newer is better.
  std::optional<int> keep_best;
  std::string metric;  // Prune refuses one that no checkpoint has.
  bool higher_is_better = false;

  // Returns InvalidArgument if a number is below 1, or only one of `keep_best` and `metric` is set.
  absl::Status Validate() const;
};

struct PruneOptions {
  // Whether to remove unfinished saves too. A save that is still under way then fails.
  bool unfinished = false;
  // Whether only to return what would be removed, and remove nothing.
  bool dry_run = false;
  // The Checkpointer's option `local`. If set, this node's part of the local tier is pruned too: of
  // what the run folder has caught up with, and of what no resume would take.
  std::optional<Location> local;
};

// Removes the checkpoints that `retention` does not keep, and returns them. Removes no file that
// Shardkeep did not write. After an error or a crash, each checkpoint is either whole or no longer
// a checkpoint.
absl::StatusOr<std::vector<CheckpointInfo>> Prune(const Location& root, const Retention& retention,
                                                  const PruneOptions& options = {});

}  // namespace shardkeep
