// Load and Read for any tensor library. dcp/checkpoint.h has their contracts.
#pragma once

#include <set>
#include <string>

#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/storage/run/saved_progress.h"

namespace shardkeep {

absl::StatusOr<LoadReport> LoadWith(const Backend& backend, State& state, const Location& location,
                                    const LoadOptions& options);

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
absl::StatusOr<LoadReport> LoadWith(const Backend& backend, State& state, const Location& location,
                                    const LoadOptions& options, LoadAttempts& attempts);

absl::StatusOr<State> ReadWith(const Backend& backend, const Location& location,
                               const ReadOptions& options);

}  // namespace shardkeep
