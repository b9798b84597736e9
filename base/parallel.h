// Runs numbered tasks on several threads. Workers::ForEach is built on InParallel, and storage/
// calls it directly to work on many files or objects at once.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace shardkeep {

// Runs `task` for 0 to count - 1, started in that order, on at most `threads` threads, of which the
// caller's is one. After the first error or exception no more tasks start. Waits for the tasks that
// are running, and returns that first error.
absl::Status InParallel(int64_t count, int threads, absl::FunctionRef<absl::Status(int64_t)> task);

}  // namespace shardkeep
