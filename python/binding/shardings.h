// The layouts of Python's DTensors, as the engine's Shardings. shardkeep._tensors makes a Placing,
// and lowering.cc asks it for the Sharding of each DTensor.
#pragma once

#include "shardkeep/planner/sharding.h"

namespace shardkeep::python {

// A DeviceMesh with placements, which many DTensors of different shapes may share.
struct Placing {
  MeshLayout layout;
  // This process's rank, as the mesh numbers it.
  int own_rank = 0;
  // Whether the mesh's ranks are ranks of the call's communicator. If they are not, the process
  // describes only its own box, and not the mesh.
  bool is_of_job = true;

  // Returns the Sharding of a DTensor of the global `shape`, of which this process holds
  // `local_shape`.
  absl::StatusOr<Sharding> For(Dims shape, const Dims& local_shape) const;
};

}  // namespace shardkeep::python
