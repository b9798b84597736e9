// Running numbered tasks on several threads.
#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace shardkeep {

// Tasks 0 to count - 1 are started in order, on at most `threads` threads, of which the caller's is
// one. Stops at the first error or exception, and returns it.
absl::Status InParallel(int64_t count, int threads, absl::FunctionRef<absl::Status(int64_t)> task);

}  // namespace shardkeep
