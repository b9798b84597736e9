// What the real calls exchange between rank 0 and one other rank, for a state of next to nothing.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "shardkeep/storage/location.h"

namespace shardkeep::bench {

// In both directions, without heartbeats.
struct Traffic {
  int64_t messages = 0;
  int64_t bytes = 0;
};

struct Rounds {
  Traffic first_save;
  // With the plan of the first.
  Traffic later_save;
  Traffic load;
};

// Runs them on threads, and leaves two checkpoints in `folder`.
absl::StatusOr<Rounds> CountRounds(const Location& folder);

}  // namespace shardkeep::bench
