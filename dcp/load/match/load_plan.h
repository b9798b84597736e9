// Everything that a load will do to one rank's state, worked out before any of it is done. The
// matcher and SavedSubtree add to the plan, and Loader, Read and Gather carry it out.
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

// Several members are deques, because requests and values point into their items, and a deque keeps
// its items in place as it grows.
struct LoadPlan {
  // A plain value to load. A request fills `bytes`, and DecodeValues decodes them into `*into`.
  struct Value {
    LeafRef stored;
    State* into = nullptr;
    std::string bytes;
  };
  // An assignment that waits until everything is read: Apply puts `state` at `path` under `node`.
  struct Change {
    State* node = nullptr;
    Path path;
    State state;
  };

  // A copy of elements that do not come from the load's source: an override, or zeros for padding.
  // `from` contains the box of `to`.
  struct Copy {
    Region from;
    Region to;
    // The key to name in the error if a cast overflows.
    const Path* key = nullptr;
  };

  // Fits `region`, a part of a live tensor, to a tensor that was saved with the different shape
  // `saved`. Returns the part of `region` that lies within that shape, with as many dimensions as
  // `saved`, or nullopt if no part does. With Padding::kZeros, also plans to zero the rest.
  std::optional<Region> Fit(Region region, const Dims& saved, Padding padding);

  // Plans to read the plain value `stored` into `into`, which must stay in place until DecodeValues
  // has run.
  absl::Status AddValue(const LeafRef& stored, State& into);

  // A check of a pickled or opaque value, whose error refuses the load. See LoadOptions::vet.
  using Vet = std::function<absl::Status(const Typed&)>;
  // Decodes `values`, whose requests must have been filled, and removes each from the list as it
  // goes. Calls `vet`, unless it is null, with each pickled or opaque value.
  absl::Status DecodeValues(const Vet& vet = nullptr);

  // Assigns `collections` and `changes`, and restores the stateful objects, which runs the caller's
  // code. Adds to `late` the keys that the objects find missing or unexpected, and a warning for
  // each object whose failure `rules` forgives.
  absl::Status Apply(const KeyRules& rules, MatchReport& late);

  // The flattened states that are being loaded: the caller's state, and the value of each PerRank.
  std::deque<FlatState> states;
  // The catalogs of per-rank subtrees, which LeafRefs and SavedSubtrees point into.
  std::deque<Catalog> subtrees;
  // Pairs of saved tensors that are one tensor in the state, and so must have equal contents.
  std::vector<Comparison> ties;
  std::vector<ReadRequest> requests;
  // The caller's tensors that the requests and copies write into.
  std::vector<const Array*> targets;
  std::vector<Copy> copies;
  std::deque<Value> values;
  std::deque<Change> changes;
  // For each matched PerRank, the map that Apply puts into its all().
  std::deque<std::pair<PerRank*, Map>> collections;
};

}  // namespace shardkeep
