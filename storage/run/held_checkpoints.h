// Remembers which checkpoints of runs this process has lately loaded or saved, and so "holds".
// dcp/load/load.cc notes each load, and Lineage each commit. All functions are thread-safe.
//
// A job may load its run with a plain Load, or open a Checkpointer for each save. Lineage asks here
// to tell such a job, which continues the run, from one that has begun from scratch.
#pragma once

#include <cstdint>
#include <vector>

#include "shardkeep/storage/run.h"

namespace shardkeep {

// Notes that this process has loaded or saved the checkpoint of `record`. Only the latest 64 notes
// are kept.

void NoteHeld(const RunRecord& record);
// Returns the number of calls of NoteHeld so far.
int64_t HeldSoFar();
// Returns the one of `checkpoints` that was noted last, or null if none has been noted since
// HeldSoFar returned `since`.
const CheckpointInfo* LastHeld(const std::vector<CheckpointInfo>& checkpoints, int64_t since);

}  // namespace shardkeep
