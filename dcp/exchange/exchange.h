// The exchange, which fills each rank's requests from what the ranks read or hold, in bounded
// memory. Loader calls it for loads that do not read directly, dcp/load/transfer.cc for a gather,
// and dcp/export/export.cc for the export of a live state.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/exchange/supply.h"

namespace shardkeep {

// Collective. Fills the regions of this rank's `requests` from the ranks' supplies, and serves the
// other ranks from `supply`. `caster` converts dtypes, and may be null if no request needs that.
// `device` is a GPU of this rank's that may carry the data, even if no request is for a GPU.
//
// `before_writing` is called on every rank or on none, before the first region changes. After an
// error from then on, the regions may hold anything. An aborted transport may even go on using
// them, so the caller must pass their owner to Operation::RetainIfAbandoned.
absl::Status Exchange(Operation& operation, Supply& supply, std::span<ReadRequest> requests,
                      const Caster* caster, absl::FunctionRef<void()> before_writing,
                      Device* device = nullptr);

}  // namespace shardkeep
