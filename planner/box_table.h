// An irregular layout: a list of boxes that tile a tensor, each with its rank. A Layout holds a
// BoxTable when no mesh describes the shards. IrregularDistribution, DecodeCatalog and
// ForeignReader create them.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"

namespace shardkeep {

// A box of a tensor, and the rank that has it.
struct Piece {
  int rank = 0;
  Box box;

  bool operator==(const Piece&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const Piece& piece) {
    return H::combine(std::move(state), piece.rank, piece.box);
  }
};

// Pieces that cover each element of a tensor exactly once. Immutable.
class BoxTable {
 public:
  // Returns the table of `pieces`, or InvalidArgument if they leave a gap, overlap, are empty or
  // lie outside `shape`. The error for a gap or an overlap names an element at fault and the ranks
  // involved.
  static absl::StatusOr<std::shared_ptr<const BoxTable>> Create(Dims shape,
                                                                std::vector<Piece> pieces);

  const Dims& shape() const { return shape_; }
  // Returns all pieces, ordered by offset.
  const std::vector<Piece>& pieces() const { return pieces_; }
  // Returns the ranks that have a piece, in increasing order.
  const std::vector<int>& ranks() const { return ranks_; }

  // Returns the pieces, uncut, that have any element of `wanted`.
  std::vector<Piece> Touching(const Box& wanted) const;
  // Returns the boxes of the pieces that `rank` has, ordered by offset.
  std::vector<Box> BoxesOf(int rank) const;

 private:
  BoxTable(Dims shape, std::vector<Piece> pieces);

  Dims shape_;
  std::vector<Piece> pieces_;
  std::vector<int> ranks_;
  // Positions in pieces_, ordered by rank.
  std::vector<int> by_rank_;
  // reach_[i] is the furthest that pieces 0 to i extend along the first dimension. Touching
  // searches it for the first piece that can overlap a box.
  std::vector<int64_t> reach_;
};

}  // namespace shardkeep
