// Lending Shardkeep an NCCL communicator. Without this, it makes one of its own when it needs to.
#pragma once

#include <nccl.h>

#include <functional>

#include "absl/status/status.h"
#include "shardkeep/dcp/communicator.h"

namespace shardkeep {

// Makes the calls on `comm` pass CUDA tensors over `nccl`, which must have the same ranks in the
// same order. Not collective, but every rank must do it. Null takes it back, which must come before
// it is destroyed. Shardkeep uses it only during a call, when no other thread may.
//
// If NCCL fails or a deadline passes during a transfer, Shardkeep has to abort the communicator,
// and lets go of it. It does so by calling `abort`, on any thread, or else ncclCommAbort. NCCL
// promises that this is safe only for a communicator that is non-blocking.
absl::Status BorrowNccl(Communicator& comm, ncclComm_t nccl, std::function<void()> abort = {});

}  // namespace shardkeep
