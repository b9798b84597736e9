// Builds the Saved that a stateful object is shown in Stateful::Prepare. PrepareState in matcher.cc
// calls SavedFor for each object.
#pragma once

#include <functional>

#include "shardkeep/dcp/load/match/saved_subtree.h"
#include "shardkeep/dcp/stateful.h"

namespace shardkeep {

// Returns what `subtree` holds for the object at `path`. `inside` is the path of the enclosing
// PerRank, or null. `skip`, which may be null, says which paths the load leaves out. The result
// refers to all the arguments, which must outlive it.
Saved SavedFor(SavedSubtree& subtree, const Path* inside, const Path& path,
               const std::function<bool(const Path&)>& skip);

}  // namespace shardkeep
