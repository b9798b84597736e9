// The Destination of a Checkpointer's save: a folder of its own inside the run folder.
// dcp/run/checkpointer.cc makes one for each save.
#pragma once

#include <memory>
#include <optional>

#include "shardkeep/storage/destinations/destination.h"
#include "shardkeep/storage/run/lineage.h"

namespace shardkeep {

struct RunEntry {
  Label label;
  bool pinned = false;
  // The run's retention rules, if the save is incremental.
  std::optional<Retention> sharing;
  // The record of the local checkpoint that the save copies, if it does.
  std::optional<RunRecord> promoted;
};

// Returns the destination for the next checkpoint of the job that `lineage` describes. `lineage`
// must outlive the result. `spelling` is Location::Spelling of the run folder, which the ranks
// compare.
std::unique_ptr<Destination> InRun(Lineage& lineage, std::string spelling, RunEntry entry);

}  // namespace shardkeep
