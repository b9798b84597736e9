// Gather, Scatter and Reshard for any tensor library. dcp/transfer.h has their contracts.
#pragma once

#include "shardkeep/dcp/transfer.h"

namespace shardkeep {

absl::StatusOr<State> GatherWith(const Backend& backend, const State& state,
                                 const GatherOptions& options);

absl::StatusOr<LoadReport> ScatterWith(const Backend& backend, State& state, const State& full,
                                       const LoadOptions& options);

absl::StatusOr<LoadReport> ReshardWith(const Backend& backend, State& state, const State& source,
                                       const LoadOptions& options);

}  // namespace shardkeep
