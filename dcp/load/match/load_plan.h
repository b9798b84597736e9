// Everything that a load will do to one rank's state, worked out before any of it is done.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/dcp/load/match/key_rules.h"
#include "shardkeep/dcp/load/match/match_report.h"
#include "shardkeep/dcp/load/source/tensor_comparison.h"

namespace shardkeep {

// Its deques keep their items in place as they grow, because requests and values point into them.
struct LoadPlan {
  struct Value {
    LeafRef stored;
    State* into = nullptr;
    std::string bytes;
  };
  // A state that is put at a path under a node once everything is read.
  struct Change {
    State* node = nullptr;
    Path path;
    State state;
  };

  // Elements that do not come from the origin. `from` contains the box of `to`.
  struct Copy {
    Region from;
    Region to;
    // For the error of a cast.
    const Path* key = nullptr;
  };

  // Plans to fill a region of a tensor from a saved one of another shape, as far as they overlap.
  // Returns the region to read into, with as many dimensions as were saved, if there is any.
  std::optional<Region> Fit(Region region, const Dims& saved, Padding padding);

  absl::Status AddValue(const LeafRef& stored, State& into);

  // As LoadOptions::vet.
  using Vet = std::function<absl::Status(const Typed&)>;
  static Vet VetOf(const LoadOptions& options);
  // Once the requests for the values are filled. Takes each value off the list as it goes.
  absl::Status DecodeValues(const Vet& vet = nullptr);

  // Makes the changes, and restores the stateful objects. Runs the caller's code. `late` gets what
  // the objects have found, and a warning for one that fails and is forgiven.
  absl::Status Apply(const KeyRules& rules, MatchReport& late);

  std::deque<FlatState> states;
  std::deque<Catalog> subtrees;
  // Of names that are one tensor in the state, and so must have been saved with equal contents.
  std::vector<Comparison> ties;
  std::vector<ReadRequest> requests;
  // The tensors of the caller that the requests write into.
  std::vector<const Array*> targets;
  std::vector<Copy> copies;
  std::deque<Value> values;
  std::deque<Change> changes;
  // What goes into PerRank::all().
  std::deque<std::pair<PerRank*, Map>> collections;
};

}  // namespace shardkeep
