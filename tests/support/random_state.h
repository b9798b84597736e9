// Random states for property tests, on threads and under mpirun.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/dcp/state.h"

namespace shardkeep::testing {

// One rank's part of some tensors. The seed fixes their dtypes, shapes and elements; the seed, the
// world size and the `variant` fix their layouts over the ranks and in memory.
class RandomState {
 public:
  RandomState(uint64_t seed, int variant, int rank, int ranks);

  State& state() { return state_; }

  void Fill();
  // Fails unless every element is right, and no byte around the elements has changed.
  absl::Status Check() const;

 private:
  struct Local {
    std::byte* memory = nullptr;
    std::vector<std::byte> expected;
  };

  State state_ = Map();
  uint64_t seed_;
  std::vector<Local> locals_;
};

}  // namespace shardkeep::testing
