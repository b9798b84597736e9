// Finds the checkpoint that a job starts from, and loads it. Checkpointer::Resume calls ResumeRun.
#pragma once

#include "shardkeep/dcp/checkpointer.h"
#include "shardkeep/dcp/run/run_log.h"
#include "shardkeep/dcp/tier/local_tier.h"
#include "shardkeep/storage/run/lineage.h"

namespace shardkeep {

// The parts of a Checkpointer that a resume uses.
struct RunContext {
  const CheckpointerOptions& options;
  RunLog& log;
  Lineage& lineage;
  // Null without a local tier.
  LocalTier* tier = nullptr;
};

// Collective. Loads into `state` a checkpoint of the run, of `from_run` or `initial`, by the rules
// that dcp/checkpointer.h gives for Checkpointer::Resume. Returns what was loaded, if anything.
absl::StatusOr<ResumeResult> ResumeRun(const RunContext& context, State& state,
                                       const ResumeOptions& options);

}  // namespace shardkeep
