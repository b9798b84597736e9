// Comparing stored tensors bit for bit, in bounded memory.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/engine/stored.h"
#include "shardkeep/dcp/pipeline/workers.h"

namespace shardkeep {

// A box of two tensors of one dtype. In a list, all firsts are of one checkpoint, as are all
// seconds.
struct Comparison {
  Stored first;
  Stored second;
  Box box;
};

inline constexpr int64_t kNoDifference = INT64_MAX;

// For each comparison, the row-major position in its box of the first element that differs. Does
// share `share` of the work, of `shares`; the smallest answer of all shares is the true one.
absl::StatusOr<std::vector<int64_t>> FirstDifferences(std::span<const Comparison> comparisons,
                                                      Workers& workers, int share = 0,
                                                      int shares = 1);

}  // namespace shardkeep
