// The states of jobs that are too large to run. Their tensors have shapes, and no data.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/array.h"
#include "shardkeep/dcp/state.h"

namespace shardkeep::bench {

struct SimulatedJob {
  // fsdp, fsdp-tp and zero hold `tensors` tensors of `shape`. 405b and moe are real models with
  // their AdamW moments, under data, tensor, pipeline and, for moe, expert parallelism.
  std::string layout;
  int ranks = 0;
  int tensors = 0;
  Dims shape;
  // The most ranks along each axis. Data parallelism takes the rest.
  int stages = 16;
  int tensor_parallel = 8;
  int expert_parallel = 64;

  // Three quarters of the ranks, on another mesh.
  SimulatedJob Resized() const;

  absl::StatusOr<State> StateOf(int rank) const;
  // Consecutive ranks describe their state alike, in groups of this size.
  int GroupSize() const;
};

// A float32 tensor that has an address of its own, and one element for all.
State::Tensor Placeholder(Dims shape);

}  // namespace shardkeep::bench
