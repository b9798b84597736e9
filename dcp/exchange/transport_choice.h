// Chooses whether an exchange moves its data between the ranks' GPUs or through host memory.
// Exchange calls ChooseTransport once it has its schedule.
#pragma once

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"

namespace shardkeep {

// The tag (see base/status.h) of the error of an exchange that has moved nothing, because its
// transport could not be set up.
inline constexpr char kNoTransportTag[] = "shardkeep/no_transport";

// Collective. Returns the transport for an exchange, which the communicator owns. `device` is a GPU
// that this rank has tensors on, or null.
//
// In a job of several ranks, the result is the session's transport between GPUs if every rank
// allows NCCL, some rank passes a GPU, and either all ranks have that transport already or each
// passes a different GPU. In the last case the transport is made here, and is not connected until
// its first group of transfers. In all other cases the result is the transport for host memory.
// Fails if only some ranks have called BorrowNccl.
absl::StatusOr<Transport*> ChooseTransport(Operation& operation, Device* device);

}  // namespace shardkeep
