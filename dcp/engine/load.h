// Load and Read for any tensor library. dcp/checkpoint.h has their contracts.
#pragma once

#include "shardkeep/dcp/checkpoint.h"

namespace shardkeep {

absl::StatusOr<LoadReport> LoadWith(const Backend& backend, State& state, const Location& location,
                                    const LoadOptions& options);

absl::StatusOr<State> ReadWith(const Backend& backend, const Location& location,
                               const ReadOptions& options);

}  // namespace shardkeep
