// The tree along which the ranks of a job talk, so that no rank has more than a few dozen peers.
// Channel sends its messages along the tree, and dcp/comm/sockets/ connects the ranks by it.
//
// A rank's parent is its number with the last digit that is not 0, in base 8, set to 0. So rank 8
// is the parent of ranks 9 to 15, and rank 0 of ranks 1 to 8, 16, 24 and so on up to 64, 128 and so
// on. Each subtree is a range of ranks. Where a node has 8 consecutive ranks, only one of them
// talks to other nodes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "shardkeep/planner/box.h"

namespace shardkeep {

class RankTree {
 public:
  // Makes the view of `rank`, in a job of `size` ranks.
  RankTree(int rank, int size) : rank_(rank), size_(size) {
    for (int64_t child = rank + 1; child < Under(rank).stop; child = Under(child).stop) {
      children_.push_back(static_cast<int>(child));
    }
  }

  // Returns -1 on rank 0.
  int parent() const { return rank_ == 0 ? -1 : static_cast<int>(rank_ - Span(rank_) * Digit()); }
  // Returns the children in increasing order.
  const std::vector<int>& children() const { return children_; }
  // Returns the children, and then the parent if there is one.
  std::vector<int> Neighbours() const {
    std::vector<int> all = children_;
    if (rank_ != 0) all.push_back(parent());
    return all;
  }

  // Returns the ranks of the subtree of `rank`, which begin with `rank` itself.
  Range Under(int64_t rank) const {
    return {rank, rank == 0 ? size_ : std::min<int64_t>(size_, rank + Span(rank))};
  }

  // Returns the neighbour through which the path to `other`, which is another rank, leads.
  int Towards(int other) const {
    if (other < rank_ || other >= Under(rank_).stop) return parent();
    return *(std::ranges::upper_bound(children_, other) - 1);
  }

  // Returns the most links that lie between rank 0 and any other rank.
  int Height() const {
    int height = 0;
    for (int64_t deepest = 1; deepest < size_; deepest = deepest * kBase + 1) ++height;
    return height;
  }

 private:
  static constexpr int kBase = 8;

  // Returns the value of the place of the last digit of `rank` that is not 0.
  static int64_t Span(int64_t rank) {
    int64_t span = 1;
    while (rank % (span * kBase) == 0) span *= kBase;
    return span;
  }
  int64_t Digit() const { return rank_ / Span(rank_) % kBase; }

  int rank_;
  int size_;
  std::vector<int> children_;
};

}  // namespace shardkeep
