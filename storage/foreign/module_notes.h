// Helpers for module notes: the notes that hold each module's entry in a state_dict's `_metadata`,
// which has its version. planner/note.h says how a catalog holds them. The readers and writers of
// torch/ and hugging_face/ use these helpers, and so does dcp/load/match/.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/planner/note.h"

namespace shardkeep {

// The name under which an export stores the text of ModuleNotesAsText: a key in the `__metadata__`
// of safetensors, and an attribute of DCP's metadata.
inline constexpr char kVersionsKey[] = "shardkeep_versions";

// Returns the serialized Value {"version": 1}, which is what a module without a note has.
const std::string& FirstVersion();

// Returns the dotted names of the modules that contain a key of a state_dict: "", "a" and "a.b" for
// "a.b.weight". The list stops at a depth of kMaxDepth, and points into `key`.
std::vector<std::string_view> ModulesAbove(std::string_view key);

// Returns a JSON object that maps each module's dotted name to its note's value in base64. Returns
// an empty string if no module has a note.
std::string ModuleNotesAsText(const std::vector<Note>& notes);
// Parses the text of ModuleNotesAsText into notes whose paths begin with `base`. Whatever cannot be
// parsed is ignored, since other tools pass the text on.
std::vector<Note> ModuleNotesIn(std::string_view text, const Path& base);

}  // namespace shardkeep
