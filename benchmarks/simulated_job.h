// The states of jobs that are too large to run, for the planning benchmark in plan.cc. Their
// tensors have shapes, and no data.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/array.h"
#include "shardkeep/dcp/state.h"

namespace shardkeep::bench {

struct SimulatedJob {
  // The kind of job. "fsdp", "fsdp-tp" and "zero" hold `tensors` tensors of `shape`. "405b" and
  // "moe" are real models with their AdamW moments, under data, tensor, pipeline and, for "moe",
  // expert parallelism.
  std::string layout;
  int ranks = 0;
  int tensors = 0;
  Dims shape;
  // Upper limits on the number of ranks along each axis. Data parallelism takes the remaining
  // ranks.
  int stages = 16;
  int tensor_parallel = 8;
  int expert_parallel = 64;

  // Returns the job that loads this job's checkpoint: three quarters of the ranks, on another mesh.
  SimulatedJob Resized() const;

  absl::StatusOr<State> StateOf(int rank) const;
  // Returns the size of the groups of consecutive ranks whose states have the same description.
  int GroupSize() const;
};

// Returns a float32 tensor of `shape` that has no memory for its elements. Each such tensor has an
// address of its own, so none counts as tied to another.
State::Tensor Placeholder(Dims shape);

}  // namespace shardkeep::bench
