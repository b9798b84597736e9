// DTensor: a rank's part of a tensor that is spread over ranks. Users put DTensors in a State, and
// the Module and Optimizer adapters and the Python binding make them for sharded tensors.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/array.h"
#include "shardkeep/planner/sharding.h"

namespace at {
class Tensor;
}

namespace shardkeep {

// A local tensor, and a Sharding that says which part of the global tensor it is. A DTensor shares
// the local tensor's memory, as a copy of an at::Tensor does, and does no communication.
class DTensor {
 public:
  DTensor(const at::Tensor& local, Sharding sharding);
  DTensor(std::shared_ptr<const Array> local, Sharding sharding)
      : array_(std::move(local)),
        sharding_(std::make_shared<const Sharding>(std::move(sharding))) {}

  // Returns a DTensor with a new local tensor of zeros on the CPU, of the shape that `rank` holds.
  // `sharding` must come from Sharding::OnMesh or Sharding::Ranges.
  static absl::StatusOr<DTensor> Zeros(DType dtype, Sharding sharding, int rank);
  // Returns a DTensor with a copy of the part of `whole` that `rank` holds, on the device of
  // `whole`. `sharding` must come from Sharding::OnMesh or Sharding::Ranges.
  static absl::StatusOr<DTensor> Slice(const at::Tensor& whole, Sharding sharding, int rank);

  at::Tensor local() const;
  const std::shared_ptr<const Array>& array() const { return array_; }
  const Sharding& sharding() const { return *sharding_; }

  // Adds another local tensor, for a rank whose parts of the global tensor lie in separate memory.
  // All parts must have one dtype, device and global shape, and none may be on a mesh.
  void Add(DTensor part) { added_.push_back(std::move(part)); }
  const std::vector<DTensor>& added() const { return added_; }

 private:
  std::shared_ptr<const Array> array_;
  std::shared_ptr<const Sharding> sharding_;
  std::vector<DTensor> added_;
};

}  // namespace shardkeep
