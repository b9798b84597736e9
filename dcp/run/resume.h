// Finding the checkpoint that a job starts from, and loading it.
#pragma once

#include "shardkeep/dcp/checkpointer.h"
#include "shardkeep/dcp/run/run_log.h"
#include "shardkeep/storage/run/lineage.h"

namespace shardkeep {

// The parts of a Checkpointer that a resume uses.
struct RunContext {
  const CheckpointerOptions& options;
  RunLog& log;
  Lineage& lineage;
};

// Collective. As Checkpointer::Resume.
absl::StatusOr<ResumeResult> ResumeRun(const RunContext& context, State& state,
                                       const ResumeOptions& options);

}  // namespace shardkeep
