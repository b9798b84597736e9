// A load that may be one of several attempts, as a resume makes them. load.cc also defines Load
// and Read, whose contracts are in dcp/checkpoint.h.
#pragma once

#include <set>
#include <string>

#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/storage/run/saved_progress.h"

namespace shardkeep {

// What the attempts to fill one state have in common, when one may follow another that failed.
struct LoadAttempts {
  // As in Reading.
  bool chosen = false;
  // Whether rank 0 is to set `progress`, from the checkpoint that is then loaded.
  bool wants_progress = false;
  SavedProgress progress;
  // Set before anything changes.
  bool modified = false;
  // This rank's tensors that no attempt so far has filled.
  std::set<std::string> spared;
};

// Leaves it to the caller to say in an error that the state is modified.
absl::StatusOr<LoadReport> TryLoad(State& state, const Location& location,
                                   const LoadOptions& options, LoadAttempts& attempts);

}  // namespace shardkeep
