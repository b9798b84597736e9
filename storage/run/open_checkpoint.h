// Opens whatever a path holds: a checkpoint of any format, or the newest one of a run.
#pragma once

#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// What a run folder, ours or another trainer's, stands for.
enum class IfRun : uint8_t {
  kOpenNewest,
  // Nothing, for a rank that leaves the choice to rank 0.
  kRefuse,
  // Whatever the folder itself holds, for a path that has been chosen already.
  kIgnore,
};

// Recognises the format by content, and reads the index. NotFound if there is no finished
// checkpoint; Unimplemented for a format that this release does not read; Aborted if the files
// were replaced while they were being opened.
absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenCheckpoint(const Location& location,
                                                                 IfRun if_run = IfRun::kOpenNewest);

}  // namespace shardkeep
