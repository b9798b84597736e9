// Irregular layouts: a list of boxes that tile a tensor.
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

class BoxTable {
 public:
  // Refuses pieces that leave a gap, overlap, are empty or lie outside `shape`. The error names an
  // element at fault and the ranks involved.
  static absl::StatusOr<std::shared_ptr<const BoxTable>> Create(Dims shape,
                                                                std::vector<Piece> pieces);

  const Dims& shape() const { return shape_; }
  // Ordered by offset.
  const std::vector<Piece>& pieces() const { return pieces_; }
  // The ranks that have a piece, in increasing order.
  const std::vector<int>& ranks() const { return ranks_; }

  std::vector<Piece> Touching(const Box& wanted) const;
  std::vector<Box> BoxesOf(int rank) const;

 private:
  BoxTable(Dims shape, std::vector<Piece> pieces);

  Dims shape_;
  std::vector<Piece> pieces_;
  std::vector<int> ranks_;
  // Positions in pieces_, ordered by rank.
  std::vector<int> by_rank_;
  // How far along the first dimension the pieces up to each one reach.
  std::vector<int64_t> reach_;
};

}  // namespace shardkeep
