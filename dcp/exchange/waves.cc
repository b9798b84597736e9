#include "shardkeep/dcp/exchange/waves.h"

#include <algorithm>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/operation.h"

namespace shardkeep {
namespace {

// Returns about how many pieces a request stands for.
int64_t PiecesOf(const ReadRequest& request) {
  if (request.unsplit == nullptr) return 1;
  const Layout& layout = request.unsplit->copies->layouts[request.copy];
  if (layout.table() != nullptr) return std::ssize(layout.table()->pieces());
  if (layout.on_mesh() == nullptr) return 1;
  return Volume(layout.on_mesh()->AxesOf(Placement::Kind::kShard)) * request.unsplit->rule.cuts;
}

}  // namespace

Tally Waves::Weigh(const Supply& supply, std::span<const ReadRequest> requests) {
  Tally pieces;
  for (const ReadRequest& request : requests) {
    pieces.try_emplace(pieces.end(), supply.WaveKey(request))->second += PiecesOf(request);
  }
  return pieces;
}

Tally Waves::Merge(const Supply& supply, const std::vector<Tally>& tallies) {
  Tally all;
  for (const Tally& tally : tallies) {
    for (const auto& [key, pieces] : tally) {
      int64_t& busiest = all[key];
      busiest = supply.is_on_rank0() ? busiest + pieces : std::max(busiest, pieces);
    }
  }
  return all;
}

std::vector<int64_t> Waves::Cut(const Tally& pieces) {
  std::vector<int64_t> cuts;
  int64_t taken = 0;
  for (const auto& [key, count] : pieces) {
    if (taken > 0 && taken + count > kPiecesInWave) {
      cuts.push_back(key);
      taken = 0;
    }
    taken += count;
  }
  return cuts;
}

Waves::Waves(const Supply& supply, std::span<ReadRequest> requests,
             const std::vector<int64_t>& cuts)
    : requests_(requests), members_(cuts.size() + 1) {
  for (int r = 0; r < std::ssize(requests); ++r) {
    members_[std::ranges::upper_bound(cuts, supply.WaveKey(requests[r])) - cuts.begin()].push_back(
        r);
  }
}

absl::StatusOr<Waves> Waves::Agree(Operation& operation, const Supply& supply,
                                   std::span<ReadRequest> requests) {
  const auto merge = [&](const std::vector<Tally>& tallies) { return Merge(supply, tallies); };
  SK_ASSIGN_OR_RETURN(const auto cuts, operation.MergingRound<std::vector<int64_t>>(
                                           Weigh(supply, requests), merge, Cut));
  return Waves(supply, requests, cuts);
}

std::span<ReadRequest> Waves::Open(int64_t wave) {
  const std::vector<int>& members = members_[wave];
  if (members.empty()) return {};
  const auto is_split = [&](int r) { return requests_[r].unsplit == nullptr; };
  if (members.back() - members[0] + 1 == std::ssize(members) &&
      std::ranges::all_of(members, is_split)) {
    return requests_.subspan(members[0], members.size());
  }
  opened_.clear();
  for (const int r : members) {
    const ReadRequest& request = requests_[r];
    if (is_split(r)) {
      opened_.push_back(request);
      continue;
    }
    for (auto& [rank, box] : PiecesToRead(*request.unsplit, request.copy, request.into.box)) {
      ReadRequest& piece = opened_.emplace_back(request);
      piece.unsplit = nullptr;
      piece.piece = std::move(box);
      piece.writer = rank;
    }
  }
  return opened_;
}

}  // namespace shardkeep
