// Opens whatever a path holds: a checkpoint of any format, or the newest one of a run. Loads
// (dcp/load/source/open_checkpoints.cc), resumes and the `shardkeep` command all open checkpoints
// here.
#pragma once

#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// What OpenCheckpoint does with a run folder, whether a Checkpointer's or another trainer's.
enum class IfRun : uint8_t {
  kOpenNewest,
  // Returns NotFound. For a rank that leaves the choice of the checkpoint to rank 0.
  kRefuse,
  // Opens only what the folder itself holds. For a path that has been chosen already.
  kIgnore,
};

// Opens the checkpoint at `location`: recognises the format by content, and reads the index.
// Involves no other rank. Returns NotFound if there is no finished checkpoint, Unimplemented for a
// format that this release does not read, and Aborted if the files were replaced while they were
// being opened.
absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenCheckpoint(const Location& location,
                                                                 IfRun if_run = IfRun::kOpenNewest);

}  // namespace shardkeep
