// What a rank measures of its own background saves. team.py lists the commands.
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

  // Takes the words after `stall`.
  double Run(const std::vector<std::string>& words);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace shardkeep::bench
