// Tests the planner's geometry: chunks, flat ranges as boxes, overflow checks, and tiling.

#include "shardkeep/planner/box.h"

#include <algorithm>

#include "shardkeep/planner/box_table.h"
#include "support/checks.h"
#include "support/oracle.h"

namespace shardkeep::testing {
namespace {

TEST_CASE("chunks are torch's, uneven and empty ones too") {
  const auto sizes = [](int64_t extent, int count) {
    Dims all;
    for (int i = 0; i < count; ++i) all.push_back(Chunk(extent, count, i).size());
    return ToString(all);
  };
  CHECK(sizes(6, 4) == "[2, 2, 2, 0]");
  CHECK(sizes(5, 4) == "[2, 2, 1, 0]");
  CHECK(sizes(1, 3) == "[1, 0, 0]");
  CHECK(sizes(0, 2) == "[0, 0]");
}

TEST_CASE("every flat range of a box is a few boxes, in order") {
  const Dims shape = {4, 5, 6};
  const Box within{{1, 2, 1}, {2, 3, 4}};
  const std::vector<int64_t> all = ElementsOf(within, shape);
  for (int64_t start = 0; start <= within.Volume(); ++start) {
    for (int64_t stop = start; stop <= within.Volume(); ++stop) {
      const std::vector<Box> boxes = FlatRangeBoxes(within, {start, stop});
      std::vector<int64_t> covered;
      for (const Box& box : boxes)
        std::ranges::copy(ElementsOf(box, shape), std::back_inserter(covered));
      REQUIRE(covered == std::vector(all.begin() + start, all.begin() + stop));
      REQUIRE(boxes.size() <= 5);
    }
  }
}

TEST_CASE("shapes and boxes that would overflow are refused") {
  CHECK(CheckShape({0, 3}).ok());
  CHECK_FALSE(CheckShape({-1}).ok());
  CHECK_FALSE(CheckShape({int64_t{1} << 40, int64_t{1} << 40}).ok());
  CHECK_FALSE(CheckShape({0, int64_t{1} << 40, int64_t{1} << 40}).ok());
  CHECK_FALSE(Box{{INT64_MAX}, {2}}.FitsIn({4}));
  CHECK_FALSE(Box{{0}, {1}}.FitsIn({4, 4}));
}

TEST_CASE("a table of boxes is accepted exactly when it tiles") {
  const Dims shape = {2, 3};
  int tilings = 0;
  for (int seed = 0; seed < 20000; ++seed) {
    Random random(seed);
    std::vector<Piece> pieces(random.Between(1, 3));
    std::vector<int> cover(Volume(shape), 0);
    for (Piece& piece : pieces) {
      for (const int64_t extent : shape) {
        piece.box.offset.push_back(random.Between(0, extent - 1));
        piece.box.shape.push_back(random.Between(1, extent - piece.box.offset.back()));
      }
      for (const int64_t element : ElementsOf(piece.box, shape)) ++cover[element];
    }
    const bool tiles = std::ranges::count(cover, 1) == Volume(shape);
    tilings += tiles ? 1 : 0;
    CAPTURE(seed);
    REQUIRE(BoxTable::Create(shape, pieces).ok() == tiles);
  }
  CHECK(tilings > 100);
}

}  // namespace
}  // namespace shardkeep::testing
