// What the binder shows a stateful object of a checkpoint, when it asks the object to prepare.
#pragma once

#include <functional>

#include "shardkeep/dcp/load/match/saved_subtree.h"
#include "shardkeep/dcp/stateful.h"

namespace shardkeep {

// For the object at `path`. `inside` and `skip` are as in FlatState::Context. The result refers to
// all the arguments.
Saved SavedFor(SavedSubtree& subtree, const Path* inside, const Path& path,
               const std::function<bool(const Path&)>& skip);

}  // namespace shardkeep
