// Whether an exchange goes between the ranks' GPUs or between their hosts.
#pragma once

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"

namespace shardkeep {

// Collective. `device` is a GPU that this rank has tensors on, or null. The answer is the session's
// transport between GPUs, which this makes if need be, when some rank has such tensors and every
// rank has a GPU of its own. It may not be connected yet.
absl::StatusOr<Transport*> ChooseTransport(Operation& operation, Device* device);

}  // namespace shardkeep
