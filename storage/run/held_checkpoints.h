// Which checkpoints of runs this process has lately loaded or saved.
//
// A job may load its run with a plain Load, or open a Checkpointer for each save. Lineage asks here
// to tell such a job, which continues the run, from one that has begun from scratch.
#pragma once

#include <cstdint>
#include <vector>

#include "shardkeep/storage/run.h"

namespace shardkeep {

// All are thread-safe.

void NoteHeld(const RunRecord& record);
// Rises with each note.
int64_t HeldSoFar();
// The one of `checkpoints` that was noted last, if that was after HeldSoFar gave `since`. Or null.
const CheckpointInfo* LastHeld(const std::vector<CheckpointInfo>& checkpoints, int64_t since);

}  // namespace shardkeep
