// Tests the text that messages and listings show for names, ranks and sizes, and the matching of a
// dotted prefix against a path.

#include "shardkeep/base/text.h"

#include "shardkeep/planner/path.h"
#include "support/checks.h"

namespace shardkeep::testing {
namespace {

TEST_CASE("names cannot control a terminal") {
  CHECK(Printable("poids.é") == "poids.é");
  CHECK(Printable("\x1b[2J\n") == "\\x1b[2J\\x0a");
  CHECK(Printable("\xff") == "\\xff");
  CHECK(Printable("\xc2\x9b") == "\\xc2\\x9b");
  CHECK(Shortened("aéz", 2) == "a...");
}

TEST_CASE("ranks and sizes read well") {
  CHECK(RankList({2}) == "rank 2");
  CHECK(RankList({0, 1, 2, 3, 8}) == "ranks 0-3, 8");
  CHECK(HumanBytes(1536) == "1.5 KiB");
}

TEST_CASE("a prefix ends between steps or at a dot") {
  const Path path = {"model", "h.0.weight"};
  CHECK(StripPrefix(path, "model") == Path{"h.0.weight"});
  CHECK(StripPrefix(path, "model.h.0") == Path{"weight"});
  CHECK(StripPrefix(path, "model.h.0.weight") == Path());
  CHECK_FALSE(StripPrefix(path, "mod"));
  CHECK_FALSE(StripPrefix(path, "model.h.0.w"));
}

}  // namespace
}  // namespace shardkeep::testing
