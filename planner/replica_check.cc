#include "shardkeep/planner/replica_check.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"

namespace shardkeep {
namespace {

// Returns, for each copy in `candidates`, the boxes whose fingerprints (hashes) add up to the
// copy's. Ranks that sent equal fingerprints form a group, and each box's rank is replaced by the
// number of its group. Copies whose lists are then equal have equal contents in every entry, so
// each list is returned only once.
std::vector<std::vector<Witness>> DistinctWitnesses(const std::vector<Candidate>& candidates,
                                                    const std::vector<int>& group_of) {
  absl::flat_hash_set<std::vector<Witness>> distinct;
  for (const Candidate& candidate : candidates) {
    std::vector<Witness> witnesses = candidate.witnesses;
    for (Witness& witness : witnesses) witness.rank = group_of[witness.rank];
    distinct.insert(std::move(witnesses));
  }
  return {distinct.begin(), distinct.end()};
}

// Returns the fingerprint of one copy of `entry`. `witnesses` is a list from DistinctWitnesses, and
// `groups` has the fingerprints that each group of ranks sent.
uint64_t FingerprintOfCopy(int entry, const std::vector<Witness>& witnesses,
                           const std::vector<Fingerprints>& groups) {
  uint64_t sum = 0;
  for (const auto& [group, box] : witnesses) {
    // A rank whose shard is empty sends no fingerprint.
    if (!groups[group].contains(entry)) continue;
    const auto& boxes = groups[group].at(entry);
    for (int b = 0; b < std::ssize(boxes); ++b) {
      if (box == Witness::kAllBoxes || box == b) sum += boxes[b];
    }
  }
  return sum;
}

}  // namespace

absl::StatusOr<std::vector<Differing>> FindDiffering(const std::vector<Contested>& contested,
                                                     const Grouped<Fingerprints>& fingerprints) {
  absl::flat_hash_map<const std::vector<Candidate>*, std::vector<std::vector<Witness>>> known;
  const auto are_equal = [&](int e, const std::vector<Candidate>& candidates) {
    std::vector<std::vector<Witness>>& copies = known[&candidates];
    if (copies.empty()) copies = DistinctWitnesses(candidates, fingerprints.group_of);
    const uint64_t first = FingerprintOfCopy(e, copies[0], fingerprints.distinct);
    return std::all_of(copies.begin() + 1, copies.end(), [&](const std::vector<Witness>& copy) {
      return FingerprintOfCopy(e, copy, fingerprints.distinct) == first;
    });
  };
  std::vector<Differing> differing;
  for (const auto& [entry, path, interchangeable, distribution] : contested) {
    if (are_equal(entry, distribution->copies())) continue;
    if (!distribution->separable) {
      return absl::InvalidArgumentError(absl::StrCat(
          Quoted(path),
          ": the shards overlap: ranks that hold the same box have different contents"));
    }
    differing.push_back({entry, interchangeable || are_equal(entry, distribution->candidates)});
  }
  return differing;
}

}  // namespace shardkeep
