// Reads a tag folder of DeepSpeed, such as global_step500, into a ForeignReader. ZeRO's flat
// partitions become shards of the model's own tensors, so only the pickles are held in memory.
// Called by folders/trainer_parts.cc.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// The paths under which the contents of a tag folder are added.
struct DeepSpeedKeys {
  // The model's state_dict, with the master weights in place of the 16-bit ones. The model is left
  // out if there is no path.
  std::optional<Path> model = Path{"model"};
  // The optimizer's state_dict, by parameter name.
  Path optimizer = {"optim"};
  // The scheduler, the counters, the configuration and the client state.
  Path others;
};

// Adds the tag folder that is the reader's current folder. `names` is that folder's listing.
// Returns Unimplemented for a layout that is not read, such as that of tensor parallelism.
absl::Status AddDeepSpeed(ForeignReader& checkpoint, const std::vector<std::string>& names,
                          const DeepSpeedKeys& keys);

}  // namespace shardkeep
