// Tests which rank reads which cells in an exchange, and when an exchange is worth having.
#include "shardkeep/planner/reader_choice.h"

#include <algorithm>

#include "support/checks.h"

namespace shardkeep::testing {
namespace {

using Readers = std::vector<int64_t>;

TEST_CASE("replicas take turns, and a cell that nobody wants is not read") {
  CHECK(ChooseReaders({{{{0, 4}, {5, 7}}}, {0, 0, 0}}, 7) == Readers{0, 1, 2, 0, -1, 1, 2});
}

TEST_CASE("shared cells go to the ranks that have least of their own") {
  // Both ranks want cells 0 to 3, and rank 0 alone wants 4 and 5.
  const Readers readers = ChooseReaders({{{{0, 6}}, {{0, 4}}}, {0, 1}}, 6);
  CHECK((readers[4] == 0 && readers[5] == 0));
  CHECK(std::ranges::count(readers, 1) == 3);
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
