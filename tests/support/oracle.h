// Random layouts, and what they mean element by element, worked out without the planner.
#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include "shardkeep/planner/sharding.h"

namespace shardkeep::testing {

// Gives the same numbers with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  // From `low` to `high`, both included.
  int Between(int64_t low, int64_t high) {
    return static_cast<int>(low + engine_() % (high - low + 1));
  }
  bool OneIn(int n) { return Between(1, n) == 1; }
  std::vector<int> Permutation(int size);

 private:
  std::mt19937_64 engine_;
};

// One rank's part of a tensor.
struct Holding {
  // None for a plain tensor.
  std::optional<Sharding> sharding;
  Dims local_shape;
  // For each local element in row-major order, its row-major position in the tensor; -1 for
  // padding.
  std::vector<int64_t> elements;
};

// A complete layout of any kind, by rank. Some ranks may not have the tensor at all.
std::vector<std::optional<Holding>> RandomLayout(Random& random, const Dims& shape, int ranks);

// The row-major positions of a box's elements in a tensor.
std::vector<int64_t> ElementsOf(const Box& box, const Dims& shape);

}  // namespace shardkeep::testing
