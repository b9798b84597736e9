// Filling the ranks' requests from what other ranks read or hold, in bounded memory.
#pragma once

#include <span>

#include "absl/functional/function_ref.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/exchange/supply.h"

namespace shardkeep {

// Collective. `before_writing` is called on every rank or on none, before the first region changes.
// After an error from then on, the regions may hold anything; see also
// Operation::RetainIfAbandoned.
absl::Status Exchange(Operation& operation, Supply& supply, std::span<ReadRequest> requests,
                      const Caster* caster, absl::FunctionRef<void()> before_writing);

}  // namespace shardkeep
