// Everything that a load will do to one rank's state, worked out before any of it is done.
#pragma once

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/dcp/engine/compare.h"
#include "shardkeep/dcp/engine/flat_state.h"

namespace shardkeep {

// Its deques keep their items in place as they grow, because requests and values point into them.
struct LoadPlan {
  struct Value {
    Stored stored;
    State* into = nullptr;
    std::string bytes;
  };
  // A state that is put at a path under a node once everything is read.
  struct Change {
    State* node = nullptr;
    Path path;
    State state;
  };

  absl::Status AddValue(const Stored& stored, State& into);

  // Once the requests are filled.
  absl::Status DecodeValues();

  // Makes the changes, and restores the stateful objects. Runs the caller's code.
  absl::Status Apply();

  std::deque<FlatState> states;
  std::deque<Catalog> subtrees;
  // Of names that are one tensor in the state, and so must have been saved with equal contents.
  std::vector<Comparison> ties;
  std::vector<ReadRequest> requests;
  // The tensors of the caller that the requests write into.
  std::vector<const Array*> targets;
  std::deque<Value> values;
  std::deque<Change> changes;
  // What goes into PerRank::all().
  std::deque<std::pair<PerRank*, Map>> collections;
};

}  // namespace shardkeep
