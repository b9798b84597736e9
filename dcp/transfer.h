// Moving state between ranks, with no disk. C++ trainers call these functions, as do the Python
// package's gather, scatter and reshard.
//
// All three calls are collective, with the errors and the rules of the calls in checkpoint.h, but
// do not wait for a background save. Each gives the result that a save followed by a load would.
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

// Collective. Returns, on rank 0, the whole job's state as Read would return it: new, whole tensors
// on the CPU, stateful objects as maps, and every rank's value in PerRank::all(). Returns None on
// the other ranks.
absl::StatusOr<State> Gather(const State& state, const GatherOptions& options = {});

// Collective. Loads rank 0's `full` into every rank's `state`, by the rules of Load. The other
// ranks' `full` is not looked at. `full` must hold no DTensor, and each PerRank in it must have its
// values in all(), as in a state from Gather or Read. `options.mode` has no effect.
//
// A tensor of `state` may share memory with `full` only if it consists of the very elements that
// would be loaded into it, as in Scatter(state, state).
absl::StatusOr<LoadReport> Scatter(State& state, const State& full,
                                   const LoadOptions& options = {});

// Collective. Loads the ranks' `source` into their `state`, by the rules of Load. A rank that has
// nothing to give, or that wants nothing, passes None or an empty map. `options.mode` has no
// effect.
//
// A tensor of `state` may share memory with `source` only if it consists of the very elements that
// would be loaded into it. `source` must not change during the call.
absl::StatusOr<LoadReport> Reshard(State& state, const State& source,
                                   const LoadOptions& options = {});

}  // namespace shardkeep
