// A worker's commands for the benchmark of the local tier, in which each rank is a node. team.py
// lists them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardkeep/shardkeep.h"

namespace shardkeep::bench {

class TierProbe {
 public:
  // `state` must outlive the probe.
  explicit TierProbe(State& state) : state_(state) {}

  // Runs the command `words`, which come after "tier", and returns its answer.
  std::string Run(const std::vector<std::string>& words);

 private:
  State& state_;
  std::optional<Checkpointer> run_;
  int64_t step_ = 0;
};

}  // namespace shardkeep::bench
