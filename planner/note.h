// Notes: facts about a state that are no part of its tree, such as the version of a module.
// Stateful objects and the readers in storage/foreign/ make notes, and the catalog carries them to
// a load.
#pragma once

#include <string>
#include <string_view>

#include "shardkeep/planner/path.h"

namespace shardkeep {

// Internal. One fact about one node of the state. Notes are stored in the index, so an object can
// read its own before a load changes anything. docs/format.md lists the topics.
struct Note {
  // The node that the note is about. For a module, the path is that of its state_dict and then,
  // unless it is the root module, its dotted name as one key.
  Path path;
  std::string topic;
  // The fact itself, as a serialized Value message (proto/value.proto).
  std::string value;
};

// The topic of a note that holds a module's entry in the `_metadata` of a state_dict. Where a
// state_dict has such notes, a module that has none is of version 1.
inline constexpr std::string_view kModuleTopic = "module";

// An object that holds tensors, such as a dataclass, is saved as a map of its parts. The map has
// the object's class under this key.
inline constexpr const char* kClassKey = "__class__";

}  // namespace shardkeep
