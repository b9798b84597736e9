// A state tree as a list of leaves, with each stateful object replaced by the state that it gives.
// CapturedState flattens a state to save it, and the matcher in dcp/load/match/ flattens one to
// load into it.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/region.h"
#include "shardkeep/dcp/stateful.h"
#include "shardkeep/planner/catalog.h"

namespace shardkeep {

// One leaf of a state: a tensor, a PerRank, or a plain value other than a map with entries.
struct Leaf {
  Path path;
  EntryKind kind = EntryKind::kValue;
  const State* node = nullptr;

  // The fields below are set only for tensors.
  const Array* array = nullptr;
  // The sharding of a DTensor, or null for a whole tensor.
  const Sharding* sharding = nullptr;
  View view;
  // The local tensors that DTensor::Add has added to the first.
  std::vector<std::pair<const Array*, View>> further;
  // The non-empty boxes that this rank holds.
  absl::InlinedVector<Region, 1> regions;
  // The position of the first leaf that is the same tensor, as tied weights are, or -1 if this leaf
  // is the first.
  int tied_to = -1;
  // Whether the regions stay as they are after the call of a save has returned, so that they may be
  // copied late. DeferredCopy sets this flag.
  bool steady = false;
  // Whether a stateful object that holds the leaf lists it in Remarks::buffers.
  bool is_buffer = false;

  // Appends each of the leaf's local tensors to `arrays`.
  void ListArrays(std::vector<const Array*>& arrays) const {
    arrays.push_back(array);
    for (const auto& part : further) arrays.push_back(part.first);
  }
  // Returns the shape of the whole tensor.
  const Dims& shape() const { return sharding != nullptr ? sharding->shape() : view.shape; }
};

// The leaves and stateful objects of a state. A FlatState points into the tree that it was made
// from, which must outlive it, and may be moved but not copied.
struct FlatState {
  // A stateful object, with the state and the remarks that it gave.
  struct Object {
    Path path;
    Stateful* object = nullptr;
    State state;
    Remarks remarks;
    // The positions in FlatState::leaves of the leaves of `state`.
    Range leaves;
  };

  struct Context {
    int rank = 0;
    int world_size = 1;
    Access access = Access::kRead;
    // Returns the state of an object, by calling Capture for a save or Prepare for a load.
    absl::FunctionRef<absl::StatusOr<State>(const Path&, Stateful&)> expand;
    // The path of the PerRank whose value is being flattened, or null for a whole state.
    const Path* inside = nullptr;
    // Returns whether to leave out the node at a path. If null, nothing is left out.
    std::function<bool(const Path&)> skip;
  };

  // Flattens `root`. An error names the key. Also makes later copies to and from GPUs wait for the
  // work that the caller has put on its current streams.
  static absl::StatusOr<FlatState> Make(const State& root, const Context& context);

  const State* root = nullptr;
  const Path* inside = nullptr;
  std::vector<Leaf> leaves;
  // The stateful objects, in the order of their paths, so each comes before the objects that it
  // holds.
  std::list<Object> objects;
  // The first GPU that a leaf is on, or null.
  Device* device = nullptr;
  // Each GPU that a leaf is on, with the caller's stream there.
  absl::flat_hash_set<std::pair<Device*, void*>> streams;
};

// Returns the status of a stateful object or a callback, with NotFound, DataLoss and Aborted
// changed to FailedPrecondition. The caller would take those codes for "there is no checkpoint" or
// "it is damaged", and the engine would take Aborted for "start over".
absl::Status AsUserError(const absl::Status& status);

// Returns `base` followed by `path`, or just `path` if `base` is null.
Path Under(const Path* base, const Path& path);

}  // namespace shardkeep
