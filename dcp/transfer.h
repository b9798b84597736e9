// Moving state between ranks, with no disk.
//
// All three calls are collective, with the errors and the rules of those in checkpoint.h, but do
// not wait for a background save. Each gives the result that a save followed by a load would.
// Beside its tensors, a rank needs only the buffers that RunOptions::memory allows. CUDA tensors
// travel over NCCL if every rank has a GPU of its own, and through host memory otherwise.
//
// After DeadlineExceeded, MPI may be unable to withdraw a transfer. The communicator then keeps the
// tensors of the call alive, and their contents cannot be relied on.
#pragma once

#include "absl/status/statusor.h"
#include "shardkeep/dcp/options.h"
#include "shardkeep/dcp/state.h"

namespace shardkeep {

// On rank 0, the whole job's state as Read would return it: new, whole tensors on the CPU, stateful
// objects as maps, and every rank's value in PerRank::all(). On the other ranks, None.
absl::StatusOr<State> Gather(const State& state, const GatherOptions& options = {});

// Loads rank 0's `full` into every rank's `state`, by the rules of Load. The other ranks' `full` is
// not looked at. It has no DTensor, and each PerRank in it has its values in all(), as from Gather
// or Read. `options.mode` has no effect.
//
// A tensor of `state` may share memory with `full` only by being the very elements that it would
// get.
absl::StatusOr<LoadReport> Scatter(State& state, const State& full,
                                   const LoadOptions& options = {});

// Loads the ranks' `source` into their `state`, by the rules of Load. A rank that has nothing to
// give, or that wants nothing, passes None or an empty map. `options.mode` has no effect.
//
// A tensor of `state` may share memory with `source` only by being the very elements that it would
// get. `source` must not change during the call.
absl::StatusOr<LoadReport> Reshard(State& state, const State& source,
                                   const LoadOptions& options = {});

}  // namespace shardkeep
