// Adds what a Checkpointer saves beside the caller's state: its assets, and a callback's extras.
#pragma once

#include "absl/status/status.h"
#include "shardkeep/dcp/state.h"

namespace shardkeep {

// Adds `part` to the state `whole` under the top-level `key`, unless `part` is empty. Returns an
// error if the state has that key already.
absl::Status AddPart(const char* key, Map part, State& whole);

}  // namespace shardkeep
