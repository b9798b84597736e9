// The exports that a Checkpointer makes of its checkpoints, in the run folder.
#pragma once

#include <memory>
#include <string>

#include "shardkeep/dcp/run/run_log.h"
#include "shardkeep/storage/run/lineage.h"

namespace shardkeep {

class RunExports {
 public:
  // `log` and `lineage` must outlive this object.
  RunExports(ExportOptions rules, RunLog& log, const Lineage& lineage);

  // Checks the rules, and returns those that the ranks must agree on.
  absl::StatusOr<NamedValues> Terms() const;
  // Collective. Exports the checkpoint of `step` that was just saved at `path`. That checkpoint is
  // the run folder's newest, and so is not pruned meanwhile.
  absl::Status Export(int64_t step, const std::string& path,
                      const std::shared_ptr<Communicator>& comm) const;

 private:
  const Location& root() const { return lineage_.run().root(); }
  Location PathOf(int64_t step, const std::string& suffix = "") const;
  // Returns the name for the export of `step`. If the run has checkpoints from that step on that
  // this job does not replace, an existing export may be theirs and must stay. The name then gets
  // the first free suffix, such as "-2".
  absl::StatusOr<std::string> NameOf(int64_t step) const;

  ExportOptions rules_;
  RunLog& log_;
  const Lineage& lineage_;
};

}  // namespace shardkeep
