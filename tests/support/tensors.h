// Real LibTorch tensors for tests that would rather not compile its headers.
#pragma once

#include <vector>

#include "shardkeep/dcp/state.h"

namespace shardkeep::testing {

using Numbers = std::vector<double>;

State::Tensor Zeros(const Dims& shape, DType dtype = DType::kFloat32);
// One-dimensional unless `shape` is given.
State::Tensor Of(const Numbers& numbers, const std::optional<Dims>& shape = std::nullopt,
                 DType dtype = DType::kFloat32);
// Another tensor on the same storage.
State::Tensor Strided(const State::Tensor& base, const Dims& shape, const Dims& strides,
                      int64_t offset = 0);

// The local elements in row-major order.
Numbers NumbersOf(const State& tensor);
View ViewOf(const State& tensor);

// This rank's part of the tensor 0, 1, 2, ..., plus `base`.
DTensor Counting(const Sharding& sharding, int rank, double base = 0);
DTensor Blank(const Sharding& sharding, int rank);

inline Sharding Rows(const Dims& shape, int ranks) {
  return Sharding::OnMesh(shape, Mesh::Line(ranks), {Shard(0)});
}

}  // namespace shardkeep::testing
