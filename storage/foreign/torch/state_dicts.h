// Finds which maps of a tree are the state_dicts of modules, and rebuilds their `_metadata` from
// the catalog's notes. Called by LayOutTorchFile.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/note.h"
#include "shardkeep/planner/path_tree.h"
#include "shardkeep/proto/value.pb.h"

namespace shardkeep {

// The `_metadata` of one state_dict: each module's entry, such as {"version": 2}, by the module's
// dotted name.
using ModuleFacts = std::map<std::string, proto::Value>;

// Returns the `_metadata` of each state_dict, by its node in `tree`. A map is a state_dict if a
// module note is about the map itself, or about a dotted prefix of one of its keys. Every module
// that contains one of the keys gets an entry, which is version 1 if the module has no note.
absl::StatusOr<std::map<int, ModuleFacts>> FindStateDicts(const PathTree& tree,
                                                          const std::vector<Note>& notes);

}  // namespace shardkeep
