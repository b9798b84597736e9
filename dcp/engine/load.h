// Load and Read for any tensor library. dcp/checkpoint.h has their contracts.
#pragma once

#include "shardkeep/dcp/checkpoint.h"

namespace shardkeep {

absl::StatusOr<LoadReport> LoadWith(const Backend& backend, State& state, const Location& location,
                                    const LoadOptions& options);

// Sets `modified` before it changes anything, and leaves it to the caller to say so in an error.
absl::StatusOr<LoadReport> LoadWith(const Backend& backend, State& state, const Location& location,
                                    const LoadOptions& options, bool& modified);

absl::StatusOr<State> ReadWith(const Backend& backend, const Location& location,
                               const ReadOptions& options);

}  // namespace shardkeep
