// Spare keys: saved keys that a state has no leaf for, but that one of its maps or stateful objects
// would take as additional keys. The matcher finds them with FindSpare, and Loader hands them out
// with TakeSpare once it knows what the other ranks use.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/dcp/load/match/saved_subtree.h"

namespace shardkeep {

// A saved subtree that a map of the state would take under a new key.
struct Spare {
  // The map, or the state of the object, that takes the subtree.
  State* node = nullptr;
  // The path from `node` to the added key.
  Path path;
  std::vector<SavedKeys::Below> entries;
  // Whether tensors that were saved sharded are taken too, and made whole.
  bool gather = false;
};

// Adds to `spares` the keys that `object` has asked for in Remarks::spare, and marks their entries
// with kSpare.
void FindSpare(SavedSubtree& subtree, FlatState::Object& object, std::vector<Spare>& spares);

// Adds to `spares` the keys that the maps of `flat` would take. Looks outside stateful objects and,
// except within a PerRank, below the top level. A map of plain values takes all that was saved in
// it, and a map with any plain value takes further plain values. Entries that are left out beside
// wanted tensors are marked with kIntrudes.
void FindSpare(SavedSubtree& subtree, const FlatState& flat, std::vector<Spare>& spares);

// Plans to add to the state each of `spares` of which `marks` shows no entry as used. A spare that
// has only plain values, and does not have `gather` set, is added even if its entries are used.
absl::Status TakeSpare(SavedSubtree& subtree, const std::vector<Spare>& spares,
                       const std::string& marks);

}  // namespace shardkeep
