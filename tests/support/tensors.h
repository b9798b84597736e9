// Helpers that make and read real LibTorch tensors, so that tests need not compile LibTorch's
// headers. Used by the tests in tests/dcp, tests/crash and tests/programs.
#pragma once

#include <vector>

#include "shardkeep/dcp/state.h"

namespace shardkeep::testing {

using Numbers = std::vector<double>;

State::Tensor Zeros(const Dims& shape, DType dtype = DType::kFloat32);
// Returns a tensor that holds `numbers`. The tensor is one-dimensional unless `shape` is given.
State::Tensor Of(const Numbers& numbers, const std::optional<Dims>& shape = std::nullopt,
                 DType dtype = DType::kFloat32);
// Returns a view of the storage of `base`. `strides` and `offset` count elements.
State::Tensor Strided(const State::Tensor& base, const Dims& shape, const Dims& strides,
                      int64_t offset = 0);

// Returns the local elements of a tensor or DTensor, in row-major order.
Numbers NumbersOf(const State& tensor);
View ViewOf(const State& tensor);

// Returns the part that `rank` holds of the float32 tensor `base`, `base` + 1, `base` + 2, ...
DTensor Counting(const Sharding& sharding, int rank, double base = 0);
// Returns the part that `rank` holds of a float32 tensor of zeros.
DTensor Blank(const Sharding& sharding, int rank);

inline Sharding Rows(const Dims& shape, int ranks) {
  return Sharding::OnMesh(shape, Mesh::Line(ranks), {Shard(0)});
}

}  // namespace shardkeep::testing
