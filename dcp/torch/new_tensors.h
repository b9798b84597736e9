// Allocates the new tensors that a read, a gather or a load makes. TorchBackend::Allocate in
// tensor.cc calls it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>

namespace shardkeep {

// Allocates tensors on huge pages, because filling new memory is mostly page faults. Once there are
// many small tensors, further ones share 4 MiB slabs. Each tensor still has a storage of its own,
// and a slab is freed with the last of its tensors.
class NewTensors {
 public:
  // Returns a tensor that is contiguous, uninitialised, and on the CPU.
  at::Tensor Make(at::IntArrayRef shape, c10::ScalarType type);

 private:
  // The total size of the small tensors so far. Slabs are used once the total reaches 4 MiB.
  size_t small_bytes_ = 0;
  // The slab that is being filled, and how many of its bytes are taken.
  std::shared_ptr<std::byte> slab_;
  size_t used_ = 0;
};

}  // namespace shardkeep
