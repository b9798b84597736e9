// The Destination of a Checkpointer's save: a new folder in the run folder.
#pragma once

#include <memory>

#include "shardkeep/storage/destinations/destination.h"
#include "shardkeep/storage/run/lineage.h"

namespace shardkeep {

// `lineage` must outlive the result. `spelling` is the run folder as the ranks compare it.
std::unique_ptr<Destination> InRun(Lineage& lineage, std::string spelling, Label label,
                                   bool pinned);

}  // namespace shardkeep
