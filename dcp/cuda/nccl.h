// Lets a C++ trainer lend Shardkeep its NCCL communicator. Without a loan, Shardkeep makes an NCCL
// communicator of its own when it needs one.
#pragma once

#include <nccl.h>

#include <functional>

#include "absl/status/status.h"
#include "shardkeep/dcp/communicator.h"

namespace shardkeep {

// Makes the calls on `comm` pass CUDA tensors over `nccl`, which must have the same ranks in the
// same order. Not collective, but every rank must call BorrowNccl. Passing a null `nccl` ends the
// loan, which must be done before the NCCL communicator is destroyed. Shardkeep uses `nccl` only
// during its own calls, and no other thread may use it then.
//
// If NCCL fails or a deadline passes during a transfer, Shardkeep has to abort `nccl`, and stops
// using it. Shardkeep aborts by calling `abort`, on any thread, or ncclCommAbort if `abort` is
// null. NCCL promises that an abort is safe only for a communicator that is non-blocking.
absl::Status BorrowNccl(Communicator& comm, ncclComm_t nccl, std::function<void()> abort = {});

}  // namespace shardkeep
