// A rank's part of a tensor that is spread over ranks.
#pragma once

#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/array.h"
#include "shardkeep/planner/sharding.h"

namespace at {
class Tensor;
}

namespace shardkeep {

// It shares the local tensor's memory, as a copy of an at::Tensor does, and does no communication.
class DTensor {
 public:
  DTensor(const at::Tensor& local, Sharding sharding);
  DTensor(std::shared_ptr<const Array> local, Sharding sharding)
      : array_(std::move(local)),
        sharding_(std::make_shared<const Sharding>(std::move(sharding))) {}

  // The sharding of these two is OnMesh or Ranges.
  // A new local tensor of zeros on the CPU, of the shape that `rank` holds.
  static absl::StatusOr<DTensor> Zeros(DType dtype, Sharding sharding, int rank);
  // A copy of the part of `whole` that `rank` holds, on the same device.
  static absl::StatusOr<DTensor> Slice(const at::Tensor& whole, Sharding sharding, int rank);

  at::Tensor local() const;
  const std::shared_ptr<const Array>& array() const { return array_; }
  const Sharding& sharding() const { return *sharding_; }

 private:
  std::shared_ptr<const Array> array_;
  std::shared_ptr<const Sharding> sharding_;
};

}  // namespace shardkeep
