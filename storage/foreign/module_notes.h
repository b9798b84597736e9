// The versions of modules in other tools' files. planner/note.h says how a catalog has them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/planner/note.h"

namespace shardkeep {

// For the text below: its key in safetensors' `__metadata__`, and its attribute in DCP's metadata.
inline constexpr char kVersionsKey[] = "shardkeep_versions";

// The serialized {"version": 1}.
const std::string& FirstVersion();

// The modules in which a key of a state_dict lies: "", "a" and "a.b" for "a.b.weight". It stops
// at kMaxDepth.
std::vector<std::string_view> ModulesAbove(std::string_view key);

// A JSON object with the value of each module's note in base64, by dotted name. Empty if no module
// has a note.
std::string ModuleNotesAsText(const std::vector<Note>& notes);
// The reverse, under `base`. It ignores what it cannot read, since other tools pass the text on.
std::vector<Note> ModuleNotesIn(std::string_view text, const Path& base);

}  // namespace shardkeep
