// Random layouts of a tensor over ranks, with the elements that each rank holds worked out one by
// one and without the planner. The planner's tests check against them, and RandomState
// (support/random_state.h) builds its tensors from them.
#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include "shardkeep/planner/sharding.h"

namespace shardkeep::testing {

// A seeded generator that gives the same numbers with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  // Returns a number from `low` to `high`, both included.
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
  // The rank's sharding, or nullopt for a plain tensor, which the rank holds whole.
  std::optional<Sharding> sharding;
  Dims local_shape;
  // For each local element in row-major order, its row-major position in the tensor; -1 for
  // padding.
  std::vector<int64_t> elements;
};

// Returns a random layout, of any kind, that covers the whole tensor: a Holding for each rank, or
// nullopt for a rank that does not have the tensor at all.
std::vector<std::optional<Holding>> RandomLayout(Random& random, const Dims& shape, int ranks);

// Returns the row-major positions of the elements of `box` in a tensor of shape `shape`.
std::vector<int64_t> ElementsOf(const Box& box, const Dims& shape);

}  // namespace shardkeep::testing
