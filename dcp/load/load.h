// One attempt at a load, for a caller that may try another checkpoint after a failure. Load makes a
// single attempt, and dcp/run/resume.cc may make several. load.cc also defines Load and Read, whose
// contracts are in dcp/checkpoint.h.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/storage/native/index.h"
#include "shardkeep/storage/run/saved_progress.h"

namespace shardkeep {

// What is carried from one attempt to fill a state to the next attempt.
struct LoadAttempts {
  // Whether the location is a checkpoint that the caller has already picked, and is not to be
  // searched as a run folder. Passed on as ReadingCall::chosen.
  bool chosen = false;
  // Whether rank 0 is to set `progress` from the checkpoint that an attempt loads.
  bool wants_progress = false;
  SavedProgress progress;
  // Whether any attempt has begun to write into the state. Set before the first write.
  bool modified = false;
  // This rank's tensors that no attempt so far has filled, named as in Loader::unfilled. Once the
  // state is modified, an attempt is refused if it would leave any other tensor unfilled, because
  // that tensor may hold bytes from a failed attempt.
  std::set<std::string> never_filled;
};

// Collective. Loads the checkpoint at `location` into `state` as Load does, and updates `attempts`.
// An error does not say whether the state was modified: the caller adds that with LoadResult.
absl::StatusOr<LoadReport> TryLoad(State& state, const Location& location,
                                   const LoadOptions& options, LoadAttempts& attempts);

// A checkpoint whose files are spread over the ranks' nodes, as one rank sees it.
struct SpreadCheckpoint {
  // The folder with those files that this rank's node has.
  Location folder;
  Index index;
  // For each rank that wrote files: the rank that this one asks for them, and one rank that has
  // them, on which all ranks agree.
  std::vector<int> readers;
  std::vector<int> servers;
};

// Collective. Does what the other TryLoad does, by an exchange whatever `options.mode` says.
absl::StatusOr<LoadReport> TryLoad(State& state, const SpreadCheckpoint& checkpoint,
                                   const LoadOptions& options, LoadAttempts& attempts);

}  // namespace shardkeep
