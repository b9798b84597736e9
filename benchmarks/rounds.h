// Counts the messages that real saves and loads of a tiny state send between rank 0 and one other
// rank. plan.cc scales the counts up to a simulated job.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "shardkeep/storage/location.h"

namespace shardkeep::bench {

// The messages of one call, in both directions, without heartbeats.
struct Traffic {
  int64_t messages = 0;
  int64_t bytes = 0;
};

struct Rounds {
  Traffic first_save;
  // A save that reuses the cached plan of the first.
  Traffic later_save;
  Traffic load;
};

// Saves twice and loads once on two ranks, which are threads, and returns the traffic of each call.
// Leaves two checkpoints in `folder`.
absl::StatusOr<Rounds> CountRounds(const Location& folder);

}  // namespace shardkeep::bench
