// The layouts of Python's distributed tensors.
#pragma once

#include <optional>

#include "shardkeep/planner/sharding.h"

namespace shardkeep::python {

// A DeviceMesh with placements.
struct Placing {
  MeshLayout layout;
  // Set if the mesh's ranks are not the call's: this process's rank in the mesh. It then states
  // only its own box.
  std::optional<int> own_rank;

  absl::StatusOr<Sharding> For(Dims shape) const;
};

}  // namespace shardkeep::python
