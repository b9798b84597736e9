// Compares stored tensors bit for bit, in bounded memory. Diff compares two checkpoints this way,
// and Loader checks that keys which are one tensor in the state were saved with equal contents.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/load/source/leaf_ref.h"

namespace shardkeep {

// A box to compare in two tensors. In a list of comparisons, every `first` must be of
// one checkpoint, and every `second` must be of one checkpoint.
struct Comparison {
  LeafRef first;
  LeafRef second;
  Box box;
};

inline constexpr int64_t kNoDifference = INT64_MAX;

// A function that is shown some elements of both tensors of comparison number `comparison`. It is
// called from several threads at once.
using PairViewer = std::function<void(size_t comparison, const std::byte* first,
                                      const std::byte* second, int64_t count)>;

// Returns, for each comparison of tensors of one dtype, the row-major position in its box of the
// first element that differs. The position is kNoDifference if none does, or if the dtypes differ.
// The work is divided into `shares` parts, of which the call does only number `share`. The true
// position is the smallest that any share returns.
absl::StatusOr<std::vector<int64_t>> FirstDifferences(std::span<const Comparison> comparisons,
                                                      Workers& workers, int share = 0,
                                                      int shares = 1,
                                                      const PairViewer& viewer = nullptr);

// A collective function that fills this rank's requests.
using Fetch = absl::FunctionRef<absl::Status(std::span<ReadRequest>)>;

// Collective. Returns the position of the first difference of each comparison, or kNoDifference,
// with the data coming from `fetch` instead of this rank's own reads. Each rank passes comparisons
// of its own.
absl::StatusOr<std::vector<int64_t>> FirstDifferences(std::span<const Comparison> comparisons,
                                                      Operation& operation, Fetch fetch);

}  // namespace shardkeep
