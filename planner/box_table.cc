#include "shardkeep/planner/box_table.h"

#include <algorithm>
#include <numeric>

#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/planner/mesh.h"

namespace shardkeep {
namespace {

// Tiling is tested in linear time, in any number of dimensions, by weighing. Each index of each
// dimension has a pseudo-random weight modulo a prime, and an element weighs the product of its
// indices' weights. Pieces that tile a region weigh exactly what the region does; others do with a
// chance of about 2^-55.
constexpr uint64_t kPrime = (uint64_t{1} << 61U) - 1;

// Returns the total weight of the indices of `dim` below `index`.
uint64_t WeightBelow(size_t dim, int64_t index) {
  uint64_t mixed = static_cast<uint64_t>(index) + (dim + 1) * 0x9e3779b97f4a7c15;
  for (int round = 0; round < 3; ++round) mixed = (mixed ^ mixed >> 32U) * 0xd6e8feb86659fd93;
  return mixed % kPrime;
}

uint64_t Weight(const Box& box) {
  absl::uint128 weight = 1;
  for (size_t d = 0; d < box.shape.size(); ++d) {
    const Range range = box.Along(d);
    weight = weight * (kPrime + WeightBelow(d, range.stop) - WeightBelow(d, range.start)) % kPrime;
  }
  return absl::Uint128Low64(weight);
}

bool Tiles(const std::vector<Piece>& pieces, const Box& region) {
  uint64_t weight = 0;
  for (const Piece& piece : pieces) {
    if (const auto part = Intersect(piece.box, region)) weight = (weight + Weight(*part)) % kPrime;
  }
  return weight == Weight(region);
}

// Returns the error for pieces that do not tile `shape`. Halves the faulty region until one element
// is left, and reports the gap or the overlap at that element.
absl::Status ExplainFault(const std::vector<Piece>& pieces, const Dims& shape) {
  Box region = Box::Whole(shape);
  for (size_t d = 0; d < shape.size(); ++d) {
    while (region.shape[d] > 1) {
      Box half = region;
      half.shape[d] /= 2;
      if (Tiles(pieces, half)) {
        region.offset[d] += half.shape[d];
        region.shape[d] -= half.shape[d];
      } else {
        region = half;
      }
    }
  }
  std::vector<std::string> holders;
  for (const Piece& piece : pieces) {
    if (!Intersect(piece.box, region)) continue;
    holders.push_back(absl::StrCat(ToString(piece.box), " on rank ", piece.rank));
  }
  const std::string element =
      absl::StrCat("element ", ToString(region.offset), " of ", ToString(shape));
  return absl::InvalidArgumentError(
      holders.empty() ? absl::StrCat("the shards leave a gap: no rank holds ", element)
                      : absl::StrCat("the shards overlap at ", element, ": ", ListSome(holders)));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const BoxTable>> BoxTable::Create(Dims shape,
                                                                 std::vector<Piece> pieces) {
  SK_RETURN_IF_ERROR(CheckShape(shape));
  for (const Piece& piece : pieces) {
    if (!piece.box.FitsIn(shape) || piece.box.Volume() == 0 || piece.rank < 0 ||
        piece.rank >= kMaxRanks) {
      return absl::InvalidArgumentError(absl::StrCat(
          "rank ", piece.rank, " has a shard that is empty or lies outside ", ToString(shape)));
    }
  }
  if (!Tiles(pieces, Box::Whole(shape))) return ExplainFault(pieces, shape);
  return std::shared_ptr<const BoxTable>(new BoxTable(std::move(shape), std::move(pieces)));
}

BoxTable::BoxTable(Dims shape, std::vector<Piece> pieces)
    : shape_(std::move(shape)), pieces_(std::move(pieces)), by_rank_(pieces_.size()) {
  const auto by_offset = [](const Piece& a, const Piece& b) { return a.box.offset < b.box.offset; };
  if (!std::ranges::is_sorted(pieces_, by_offset)) std::ranges::sort(pieces_, by_offset);
  std::iota(by_rank_.begin(), by_rank_.end(), 0);
  std::ranges::stable_sort(by_rank_, {}, [&](int i) { return pieces_[i].rank; });
  for (const int i : by_rank_) {
    if (ranks_.empty() || ranks_.back() != pieces_[i].rank) ranks_.push_back(pieces_[i].rank);
  }
  if (shape_.empty()) return;
  for (const Piece& piece : pieces_) {
    reach_.push_back(std::max(reach_.empty() ? 0 : reach_.back(), piece.box.Along(0).stop));
  }
}

std::vector<Piece> BoxTable::Touching(const Box& wanted) const {
  if (shape_.empty()) return pieces_;
  std::vector<Piece> found;
  const Range rows = wanted.Along(0);
  auto piece = pieces_.begin() + (std::ranges::upper_bound(reach_, rows.start) - reach_.begin());
  for (; piece != pieces_.end() && piece->box.offset[0] < rows.stop; ++piece) {
    if (Intersect(piece->box, wanted)) found.push_back(*piece);
  }
  return found;
}

std::vector<Box> BoxTable::BoxesOf(int rank) const {
  std::vector<Box> boxes;
  const auto rank_of = [&](int i) { return pieces_[i].rank; };
  for (const int i : std::ranges::equal_range(by_rank_, rank, {}, rank_of)) {
    boxes.push_back(pieces_[i].box);
  }
  return boxes;
}

}  // namespace shardkeep
