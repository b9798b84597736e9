// Facts about a state that are no part of its tree, such as the version of a module.
#pragma once

#include <string>
#include <string_view>

#include "shardkeep/planner/path.h"

namespace shardkeep {

// Internal. A note is stored in the index, so an object has it before a load changes anything.
// docs/format.md lists the topics.
struct Note {
  // The node that the note is about. A module's is the path of its state_dict and then, unless it
  // is the root module, its dotted name as one key.
  Path path;
  std::string topic;
  // A serialized Value message.
  std::string value;
};

// A module's entry in the `_metadata` of a state_dict. Where a state_dict has such notes, a module
// that has none is of version 1.
inline constexpr std::string_view kModuleTopic = "module";

// In the map that stands for an object made of tensors, this key has the object's class.
inline constexpr const char* kClassKey = "__class__";

}  // namespace shardkeep
