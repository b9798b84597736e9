// Which maps of a tree are the state_dicts of modules, and what their `_metadata` is.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/note.h"
#include "shardkeep/planner/path_tree.h"
#include "shardkeep/proto/value.pb.h"

namespace shardkeep {

// By the dotted name of a module.
using ModuleFacts = std::map<std::string, proto::Value>;

// By node. A map is a state_dict if a module's note is about it or about the start of one of its
// keys. Every module in which one of its keys lies has facts.
absl::StatusOr<std::map<int, ModuleFacts>> FindStateDicts(const PathTree& tree,
                                                          const std::vector<Note>& notes);

}  // namespace shardkeep
