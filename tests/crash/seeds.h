// The seeds of the random histories that the tests in tests/crash play: 0 to 299, or
// FIRST to STOP - 1 if the environment has SHARDKEEP_TEST_SEEDS="FIRST STOP".
#pragma once

#include <catch2/catch_test_macros.hpp>
#include <cstdint>
#include <cstdlib>
#include <ranges>
#include <sstream>

namespace shardkeep::testing {

inline auto Seeds() {
  uint32_t first = 0;
  uint32_t stop = 300;
  if (const char* seeds = std::getenv("SHARDKEEP_TEST_SEEDS")) {
    REQUIRE(std::istringstream(seeds) >> first >> stop);
  }
  return std::views::iota(first, stop);
}

}  // namespace shardkeep::testing
