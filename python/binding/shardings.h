// The layouts of Python's distributed tensors.
#pragma once

#include "shardkeep/planner/sharding.h"

namespace shardkeep::python {

// A DeviceMesh with placements.
struct Placing {
  MeshLayout layout;
  // This process's rank in the mesh.
  int own_rank = 0;
  // Whether the mesh's ranks are the call's. If they are not, the process states only its own box.
  bool is_of_job = true;

  absl::StatusOr<Sharding> For(Dims shape, const Dims& local_shape) const;
};

}  // namespace shardkeep::python
