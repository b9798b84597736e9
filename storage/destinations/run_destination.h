// The Destination of a Checkpointer's save: a folder of its own inside the run folder.
// dcp/run/checkpointer.cc makes one for each save.
#pragma once

#include <memory>
#include <optional>

#include "shardkeep/storage/destinations/destination.h"
#include "shardkeep/storage/run/lineage.h"

namespace shardkeep {

// Returns the destination for the next checkpoint of the job that `lineage` describes. `lineage`
// must outlive the result. `spelling` is Location::Spelling of the run folder, which the ranks
// compare. `sharing` has the run's retention rules if the save is incremental.
std::unique_ptr<Destination> InRun(Lineage& lineage, std::string spelling, Label label, bool pinned,
                                   std::optional<Retention> sharing);

}  // namespace shardkeep
