// Tests which rank reads which cells in an exchange, and when an exchange is worth having.
#include "shardkeep/planner/reader_choice.h"

#include <algorithm>
#include <random>
#include <set>

#include "support/checks.h"

namespace shardkeep::testing {
namespace {

using Ranks = std::vector<int>;
using Wanted = Grouped<std::vector<Range>>;

Ranks ReaderOfEach(const Wanted& wanted, int64_t cells) {
  const Readers readers = ChooseReaders(wanted);
  Ranks ranks(cells);
  for (int64_t cell = 0; cell < cells; ++cell) ranks[cell] = readers.Of(cell);
  return ranks;
}

TEST_CASE("replicas take turns, and a cell that nobody wants is not read") {
  CHECK(ReaderOfEach({{{{0, 4}, {5, 7}}}, {0, 0, 0}}, 8) == Ranks{0, 1, 2, 0, -1, 1, 2, -1});
}

TEST_CASE("shared cells go to the ranks that have least of their own") {
  // Both ranks want cells 0 to 3, and rank 0 alone wants 4 and 5.
  const Ranks readers = ReaderOfEach({{{{0, 6}}, {{0, 4}}}, {0, 1}}, 6);
  CHECK((readers[4] == 0 && readers[5] == 0));
  CHECK(std::ranges::count(readers, 1) == 3);
}

TEST_CASE("each wanted cell is read by a rank that wants it") {
  constexpr int64_t kCells = 2000;
  for (unsigned seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    Wanted wanted{.distinct = std::vector<std::vector<Range>>(1 + random() % 5)};
    for (size_t rank = 0; rank < 9; ++rank) {
      wanted.group_of.push_back(static_cast<int>(rank % wanted.distinct.size()));
    }
    std::vector<std::set<int>> groups_of(kCells);
    for (int group = 0; group < std::ssize(wanted.distinct); ++group) {
      for (auto start = static_cast<int64_t>(random() % 300); start < kCells;) {
        const int64_t stop =
            std::min<int64_t>(kCells, start + 1 + std::ssize(wanted.distinct) * (random() % 90));
        wanted.distinct[group].push_back({start, stop});
        for (; start < stop; ++start) groups_of[start].insert(group);
        start += static_cast<int64_t>(random() % 3 * 100);
      }
    }
    const Ranks readers = ReaderOfEach(wanted, kCells);
    for (int64_t cell = 0; cell < kCells; ++cell) {
      CAPTURE(seed, cell);
      REQUIRE((readers[cell] < 0 ? groups_of[cell].empty()
                                 : groups_of[cell].contains(wanted.group_of[readers[cell]])));
    }
  }
}

TEST_CASE("ranks that all want nearly everything share it evenly, in few stretches") {
  constexpr int kRanks = 1000;
  constexpr int64_t kShared = 1'000'000;
  Wanted wanted;
  for (int rank = 0; rank < kRanks; ++rank) {
    wanted.distinct.push_back({{0, kShared}, {kShared + rank + 1, kShared + rank + 2}});
    wanted.group_of.push_back(rank);
  }
  CHECK(ChooseReaders(wanted).starts.size() < 10 * kRanks);
  std::vector<int64_t> load(kRanks);
  for (const int rank : ReaderOfEach(wanted, kShared)) ++load.at(rank);
  CHECK(std::ranges::max(load) <= kShared / kRanks * 9 / 8);
}

TEST_CASE("an exchange must save half of the data, and 64 MiB") {
  constexpr int64_t kMiB = 1 << 20;
  CHECK(ExchangePays(1500 * kMiB, 1000 * kMiB));
  CHECK(!ExchangePays(1499 * kMiB, 1000 * kMiB));
  CHECK(ExchangePays(72 * kMiB, 8 * kMiB));
  CHECK(!ExchangePays(71 * kMiB, 8 * kMiB));
}

}  // namespace
}  // namespace shardkeep::testing
