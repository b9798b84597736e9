// Random states for property tests. The layout, transfer and GPU tests in tests/dcp use them on
// threads, and tests/programs/job.cc uses them under mpirun.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/shardkeep.h"
#include "support/memory.h"

namespace shardkeep::testing {

// One rank's part of a state of random tensors. The seed fixes their dtypes, shapes and elements;
// the seed, the world size and `variant` fix their layouts over the ranks and in memory. If `other`
// is not null, most tensors are in that memory, and the rest on the host.
class RandomState {
 public:
  RandomState(uint64_t seed, int variant, int rank, int ranks, Memory* other = nullptr);

  State& state() { return state_; }

  // Writes the seed's elements into the tensors, which start as zeros.
  void Fill();
  // Fails unless every element is right, and no byte around the elements has changed.
  absl::Status Check() const;
  // Fails unless `full`, a gathered state, has all of the seed's tensors, whole and right.
  static absl::Status CheckFull(uint64_t seed, const State& full);

 private:
  struct Local {
    Memory* memory = nullptr;
    std::byte* data = nullptr;
    std::vector<std::byte> expected;
  };

  State state_ = Map();
  uint64_t seed_;
  std::vector<Local> locals_;
};

// Saves the seed's tensors at `path`, and checks the result of every load mode, of Reshard, of
// Gather and of Scatter, each into another layout. Collective. `other` is passed to RandomState.
absl::Status MoveEveryWay(uint64_t seed, const Location& path,
                          const std::shared_ptr<Communicator>& comm, Memory* other = nullptr);

}  // namespace shardkeep::testing
