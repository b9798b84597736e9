#include "shardkeep/planner/reader_choice.h"

#include <algorithm>

namespace shardkeep {
namespace {

// An exchange must save at least this many bytes of reading. Fewer are read in about the time that
// it takes to arrange one.
constexpr int64_t kSmallestSaving = 64 << 20;

// Ranks that want the same cells, and take turns at reading them.
struct Group {
  std::vector<int> ranks;
  int64_t taken = 0;

  int64_t load() const { return taken / std::ssize(ranks); }
  int Take() { return ranks[taken++ % ranks.size()]; }
};

}  // namespace

std::vector<int64_t> ChooseReaders(const Grouped<std::vector<Range>>& wanted, int64_t cells) {
  std::vector<Group> groups(wanted.distinct.size());
  for (int rank = 0; rank < std::ssize(wanted.group_of); ++rank) {
    groups[wanted.group_of[rank]].ranks.push_back(rank);
  }
  std::vector<absl::InlinedVector<int, 2>> takers(cells);
  for (int g = 0; g < std::ssize(groups); ++g) {
    for (const Range& run : wanted.distinct[g]) {
      for (int64_t cell = run.start; cell < run.stop; ++cell) takers.at(cell).push_back(g);
    }
  }
  // Cells that only one group of ranks wants are assigned first, so that the shared cells can even
  // out the load.
  std::vector<int64_t> readers(cells, -1);
  for (const bool forced : {true, false}) {
    for (int64_t cell = 0; cell < cells; ++cell) {
      if (takers[cell].empty() || (takers[cell].size() == 1) != forced) continue;
      const int least = std::ranges::min(takers[cell], {}, [&](int g) { return groups[g].load(); });
      readers[cell] = groups[least].Take();
    }
  }
  return readers;
}

bool ExchangePays(int64_t uncached, int64_t distinct) {
  return uncached - distinct >= std::max(distinct / 2, kSmallestSaving);
}

}  // namespace shardkeep
