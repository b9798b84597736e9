#include "shardkeep/planner/reader_choice.h"

#include <algorithm>
#include <set>

namespace shardkeep {
namespace {

// An exchange must save at least this many bytes of reading. Fewer are read in about the time that
// it takes to arrange one.
constexpr int64_t kSmallestSaving = 64 << 20;

// Shared cells are handed out in stretches, of which each rank gets about this many.
constexpr int64_t kStretchesForRank = 8;

// Ranks that want the same cells, and take turns at reading them.
struct Group {
  std::vector<int> ranks;
  int64_t taken = 0;

  int64_t load() const { return taken / std::ssize(ranks); }
};

// The cell at which a group begins or ceases to want cells.
struct Edge {
  int64_t cell = 0;
  bool begins = false;
  int group = 0;

  auto operator<=>(const Edge&) const = default;
};

class ReaderChooser {
 public:
  explicit ReaderChooser(const Grouped<std::vector<Range>>& wanted)
      : groups_(wanted.distinct.size()) {
    for (int rank = 0; rank < std::ssize(wanted.group_of); ++rank) {
      groups_[wanted.group_of[rank]].ranks.push_back(rank);
    }
    for (int g = 0; g < std::ssize(groups_); ++g) {
      for (const Range& run : wanted.distinct[g]) {
        edges_.push_back({run.start, true, g});
        edges_.push_back({run.stop, false, g});
      }
    }
    std::ranges::sort(edges_);
    int64_t cells = 0;
    Sweep([&](Range range) { cells += range.size(); });
    stretch_ = std::max<int64_t>(1, cells / (kStretchesForRank * std::ssize(wanted.group_of)));
  }

  Readers Run() {
    // Cells that only one group wants are assigned first, so that the shared cells can even out the
    // load.
    for (const bool forced : {true, false}) {
      Sweep([&](Range range) {
        if ((takers_.size() == 1) == forced) Assign(range);
      });
    }
    std::ranges::sort(stretches_, {}, [](const auto& one) { return one.first.start; });
    Readers readers;
    const auto add = [&](int64_t start, int rank) {
      if (!readers.ranks.empty() && readers.ranks.back() == rank) return;
      readers.starts.push_back(start);
      readers.ranks.push_back(rank);
    };
    int64_t stop = 0;
    for (const auto& [cells, rank] : stretches_) {
      if (cells.start > stop) add(stop, -1);
      add(cells.start, rank);
      stop = cells.stop;
    }
    add(stop, -1);
    return readers;
  }

 private:
  // Calls `visit` for each range of cells that the same groups want, with those in `takers_`.
  template <typename Visit>
  void Sweep(const Visit& visit) {
    int64_t start = 0;
    for (const auto& [cell, begins, group] : edges_) {
      if (cell > start && !takers_.empty()) visit(Range{start, cell});
      start = cell;
      if (begins) {
        takers_.emplace(groups_[group].load(), group);
      } else {
        takers_.erase({groups_[group].load(), group});
      }
    }
  }

  // Hands out `cells`, a stretch at a time, each to the least loaded of `takers_`.
  void Assign(Range cells) {
    while (cells.size() > 0) {
      const int least = takers_.extract(takers_.begin()).value().second;
      Group& group = groups_[least];
      const int64_t count = std::min(cells.size(), stretch_ - group.taken % stretch_);
      stretches_.emplace_back(Range{cells.start, cells.start + count},
                              group.ranks[group.taken / stretch_ % group.ranks.size()]);
      group.taken += count;
      cells.start += count;
      takers_.emplace(group.load(), least);
    }
  }

  std::vector<Group> groups_;
  std::vector<Edge> edges_;
  // How many cells a rank is given at a time.
  int64_t stretch_ = 1;
  // The groups that want the cells at which Sweep is, by load.
  std::set<std::pair<int64_t, int>> takers_;
  std::vector<std::pair<Range, int>> stretches_;
};

}  // namespace

int Readers::Of(int64_t cell) const {
  const auto next = std::ranges::upper_bound(starts, cell);
  return next == starts.begin() ? -1 : ranks[next - starts.begin() - 1];
}

Readers ChooseReaders(const Grouped<std::vector<Range>>& wanted) {
  return ReaderChooser(wanted).Run();
}

bool ExchangePays(int64_t uncached, int64_t distinct) {
  return uncached - distinct >= std::max(distinct / 2, kSmallestSaving);
}

}  // namespace shardkeep
