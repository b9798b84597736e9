#include "shardkeep/dcp/tools/tensor_pairs.h"

#include <mutex>

#include "shardkeep/dcp/tools/numbers.h"
#include "shardkeep/dcp/tools/stats.h"

namespace shardkeep {
namespace {

// What one rank, or the whole job, has found of one pair.
struct PairOutcome {
  size_t pair = 0;
  int64_t first_difference = kNoDifference;
  Gap gap;
};

Dims PositionOf(int64_t element, const Dims& shape) {
  Dims position = RowMajorStrides(shape);
  for (size_t d = 0; d < shape.size(); ++d) position[d] = element / position[d] % shape[d];
  return position;
}

// Returns how the two tensors differ, or an empty string if they do not.
std::string DetailOf(const Comparison& pair, const PairOutcome& outcome) {
  if (pair.first.leaf->dtype != pair.second.leaf->dtype) {
    return Describe(*pair.first.leaf) + " in the first, " + Describe(*pair.second.leaf) +
           " in the second";
  }
  if (outcome.first_difference == kNoDifference) return "";
  return "first differs at " + ToString(PositionOf(outcome.first_difference, pair.box.shape));
}

}  // namespace

void TensorPairs::Add(const LeafRef& first, const LeafRef& second, std::string key) {
  const auto [known, is_new] =
      numbers_.try_emplace({first.catalog->StoredAs(first.entry), first.copy, first.part,
                            second.catalog->StoredAs(second.entry), second.copy, second.part},
                           comparisons_.size());
  if (is_new) comparisons_.push_back({first, second, Box::Whole(first.leaf->shape)});
  keys_.emplace_back(std::move(key), known->second);
}

absl::StatusOr<std::vector<Difference>> TensorPairs::Compare(Operation& operation) const {
  std::vector<Gap> gaps(comparisons_.size());
  std::mutex mutex;
  const PairViewer measure = [&](size_t pair, const std::byte* a, const std::byte* b,
                                 int64_t count) {
    const DType first = comparisons_[pair].first.leaf->dtype;
    const DType second = comparisons_[pair].second.leaf->dtype;
    if (!CanMeasure(first, second)) return;
    const Gap gap = Measure(first, a, second, b, count);
    const std::scoped_lock lock(mutex);
    gaps[pair].Add(gap);
  };
  const auto compare = [&] {
    return FirstDifferences(comparisons_, operation.workers(), operation.rank(), operation.size(),
                            scope_.stats ? measure : nullptr);
  };
  SK_ASSIGN_OR_RETURN(const std::vector<int64_t> positions, operation.WorkWithResult(compare));
  std::vector<PairOutcome> own;
  for (size_t i = 0; i < gaps.size(); ++i) {
    if (positions[i] != kNoDifference || gaps[i].largest > 0 || gaps[i].own_squares > 0)
      own.push_back({i, positions[i], gaps[i]});
  }
  SK_ASSIGN_OR_RETURN(const std::vector<PairOutcome> all, CollectItems(operation, own));
  std::vector<PairOutcome> outcomes(comparisons_.size());
  for (const PairOutcome& some : all) {
    PairOutcome& outcome = outcomes.at(some.pair);
    outcome.first_difference = std::min(outcome.first_difference, some.first_difference);
    outcome.gap.Add(some.gap);
  }

  std::vector<Difference> differences;
  // For each pair that has been reported, its position in `differences`.
  std::map<size_t, size_t> reported;
  for (const auto& [key, number] : keys_) {
    const Comparison& pair = comparisons_[number];
    Difference difference{key, DetailOf(pair, outcomes[number])};
    if (difference.detail.empty()) continue;
    if (scope_.stats) {
      const auto [earlier, is_new] = reported.try_emplace(number, differences.size());
      if (!is_new) {
        differences[earlier->second].tied.push_back(key);
        continue;
      }
      if (HasNumbers(pair.first.leaf->dtype))
        difference.distance = outcomes[number].gap.ToDistance();
    }
    differences.push_back(std::move(difference));
  }
  return differences;
}

}  // namespace shardkeep
