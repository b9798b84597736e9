// Memory lets a test make and access tensors in the same way on the host and on a GPU. RandomState
// (support/random_state.h) calls it, and GpuMemory (support/gpu_memory.h) implements it for GPUs.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "shardkeep/dcp/state.h"

namespace shardkeep::testing {

class Memory {
 public:
  static Memory& Host();

  virtual ~Memory() = default;

  // Returns a one-dimensional tensor of `count` zeros in this memory.
  virtual State::Tensor Zeros(int64_t count, DType dtype) = 0;
  // Copies host `bytes` to `to`, as a trainer's kernel would write: on a GPU, the copy is only
  // queued on the thread's stream.
  virtual void Write(std::byte* to, std::span<const std::byte> bytes) = 0;
  // Returns a host copy of `size` bytes at `from`, after all earlier writes have taken effect.
  virtual std::vector<std::byte> Read(const std::byte* from, int64_t size) = 0;
};

}  // namespace shardkeep::testing
