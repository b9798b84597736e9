// The pairs of tensors that Diff compares. Reads each distinct pair once, with the ranks sharing
// the work, and turns the outcome into differences.
#pragma once

#include <array>
#include <map>
#include <string>
#include <vector>

#include "shardkeep/dcp/load/source/tensor_comparison.h"
#include "shardkeep/dcp/tools.h"

namespace shardkeep {

class TensorPairs {
 public:
  explicit TensorPairs(const DiffScope& scope) : scope_(scope) {}

  // Adds two tensors of one shape, under the name `key`. Their dtypes may differ only with
  // DiffScope::stats, and if CanMeasure takes them.
  void Add(const LeafRef& first, const LeafRef& second, std::string key);

  // Collective. Returns the differences, in the order of the keys.
  absl::StatusOr<std::vector<Difference>> Compare(Operation& operation) const;

 private:
  DiffScope scope_;
  std::vector<Comparison> comparisons_;
  // The position in `comparisons_` of each pair, by the entry, the copy and the part of both.
  std::map<std::array<int, 6>, size_t> numbers_;
  // Each key, with the position of its pair. Keys that are tied in both checkpoints have one pair.
  std::vector<std::pair<std::string, size_t>> keys_;
};

}  // namespace shardkeep
