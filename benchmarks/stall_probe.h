// StallProbe measures, on one rank, how much a background save holds up a trainer. worker.cc passes
// it the `stall` commands, which team.py lists.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardkeep/dcp/state.h"

namespace shardkeep::bench {

class StallProbe {
 public:
  // `state` is a map of DTensors.
  explicit StallProbe(State state);
  StallProbe(const StallProbe&) = delete;
  StallProbe& operator=(const StallProbe&) = delete;
  ~StallProbe();

  // Runs one command, given as the words after `stall`. Returns seconds, or for `idle` a share of
  // one core. `start` and `idle` are collective.
  double Run(const std::vector<std::string>& words);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace shardkeep::bench
