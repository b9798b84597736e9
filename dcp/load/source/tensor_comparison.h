// Comparing stored tensors bit for bit, in bounded memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/load/source/leaf_ref.h"

namespace shardkeep {

// A box of two tensors of one dtype. In a list, all firsts are of one checkpoint, as are all
// seconds.
struct Comparison {
  LeafRef first;
  LeafRef second;
  Box box;
};

inline constexpr int64_t kNoDifference = INT64_MAX;

// For each comparison, the row-major position in its box of the first element that differs. Does
// share `share` of the work, of `shares`; the smallest answer of all shares is the true one.
absl::StatusOr<std::vector<int64_t>> FirstDifferences(std::span<const Comparison> comparisons,
                                                      Workers& workers, int share = 0,
                                                      int shares = 1);

// Fills requests, together with the other ranks.
using Fetch = absl::FunctionRef<absl::Status(std::span<ReadRequest>)>;

// Collective. The same for data that this rank cannot read. Each rank has comparisons of its own.
absl::StatusOr<std::vector<int64_t>> FirstDifferences(std::span<const Comparison> comparisons,
                                                      Operation& operation, Fetch fetch);

}  // namespace shardkeep
