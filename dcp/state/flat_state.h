// A state tree as a list of leaves, with its stateful objects opened up.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/region.h"
#include "shardkeep/dcp/stateful.h"
#include "shardkeep/planner/catalog.h"

namespace shardkeep {

// A tensor, a PerRank, or a plain value other than a map with entries.
struct Leaf {
  Path path;
  EntryKind kind = EntryKind::kValue;
  const State* node = nullptr;

  // The rest is for tensors.
  const Array* array = nullptr;
  // Null for a plain tensor.
  const Sharding* sharding = nullptr;
  View view;
  // The non-empty boxes that this rank holds.
  absl::InlinedVector<Region, 1> regions;
  // The first leaf that is the same tensor, or -1 if this is it.
  int tied_to = -1;
  // Whether the regions stay as they are after the call of a save has returned.
  bool steady = false;
  // Whether its object lists it among the buffers.
  bool is_buffer = false;

  const Dims& shape() const { return sharding != nullptr ? sharding->shape() : view.shape; }
};

// Points into the tree that it was made from, and may be moved but not copied.
struct FlatState {
  struct Object {
    Path path;
    Stateful* object = nullptr;
    State state;
    Remarks remarks;
    // The leaves of `state`.
    Range leaves;
  };

  struct Context {
    int rank = 0;
    int world_size = 1;
    Access access = Access::kRead;
    // Gives the state of an object: Capture or Prepare.
    absl::FunctionRef<absl::StatusOr<State>(const Path&, Stateful&)> expand;
    // The path of the PerRank whose value this is, or null for a whole state.
    const Path* inside = nullptr;
    // Whether to leave out the node at a path. May be null.
    std::function<bool(const Path&)> skip;
  };

  // Errors name the key. From now on, copies to and from GPUs come after the caller's work there.
  static absl::StatusOr<FlatState> Make(const State& root, const Context& context);

  const State* root = nullptr;
  const Path* inside = nullptr;
  std::vector<Leaf> leaves;
  // In the order of their paths, and so each before the objects that it holds.
  std::list<Object> objects;
  // The first GPU that a leaf is on, or null.
  Device* device = nullptr;
};

// An error of a stateful object, under a code that the caller cannot take for "there is no
// checkpoint" or "it is damaged", and the engine cannot take for "start over".
absl::Status FromObject(const absl::Status& status);

// `path` under `base`, which may be null.
Path Under(const Path* base, const Path& path);

}  // namespace shardkeep
