// Saved keys that a state has no place for. The binder finds them, and the loader hands out those
// that no rank wants.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/dcp/load/match/saved_subtree.h"

namespace shardkeep {

// A saved subtree that a map of the state would take under a new key.
struct Spare {
  State* node = nullptr;
  // From `node` to the new key.
  Path path;
  std::vector<SavedKeys::Below> entries;
  // As for Scope::Grow.
  bool gather = false;
};

// The spare keys that a stateful object has asked for.
void FindSpare(SavedSubtree& subtree, FlatState::Object& object, std::vector<Spare>& spares);

// Looks below the top level of a state, outside its objects. A map of plain values takes all that
// was saved in it, and a map with any plain value takes further plain values. What is left out
// beside wanted tensors is marked as an intruder.
void FindSpare(SavedSubtree& subtree, const FlatState& flat, std::vector<Spare>& spares);

// Plans to add each of `spares` that has only plain values, or of which no entry is used according
// to `marks`.
absl::Status TakeSpare(SavedSubtree& subtree, const std::vector<Spare>& spares,
                       const std::string& marks);

}  // namespace shardkeep
