// The tensors that a read or a gather makes.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>

namespace shardkeep {

// Filling new memory is mostly page faults, so it asks for huge pages. When there are many small
// tensors, they share those: each has a storage of its own, and 4 MiB are freed with the last of
// them.
class NewTensors {
 public:
  // Contiguous, uninitialised, and on the CPU.
  at::Tensor Make(at::IntArrayRef shape, c10::ScalarType type);

 private:
  size_t small_bytes_ = 0;
  std::shared_ptr<std::byte> slab_;
  size_t used_ = 0;
};

}  // namespace shardkeep
