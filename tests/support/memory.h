// A kind of memory that tests make tensors in.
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

  // One-dimensional.
  virtual State::Tensor Zeros(int64_t count, DType dtype) = 0;
  // As a trainer's kernel would: on a GPU, it is only put on the thread's stream.
  virtual void Write(std::byte* to, std::span<const std::byte> bytes) = 0;
  virtual std::vector<std::byte> Read(const std::byte* from, int64_t size) = 0;
};

}  // namespace shardkeep::testing
