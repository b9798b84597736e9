// Saving, loading and reading one checkpoint. C++ trainers and the Python package call these
// functions. To keep a series of checkpoints in a run folder, use Checkpointer in checkpointer.h.
//
// Save and Load are collective: every rank of the communicator calls them, in the same order, with
// the same path and options, and one call at a time. They succeed or fail on every rank, with one
// error that names the rank, key, file and cause. The communicator stays usable after an error,
// except DeadlineExceeded. No exception leaves these calls. Both first wait for a background save
// that is under way. The error codes are:
//
//   NotFound            There is no finished checkpoint at the path.
//   DataLoss            A file is damaged or missing.
//   FailedPrecondition  The checkpoint does not match the state.
//   InvalidArgument     The state, path or options are wrong, or the ranks disagree on them.
//   AlreadyExists       The path holds a checkpoint, and overwrite is off.
//   Unimplemented       A newer format, or a kind of file or tensor that is not supported.
//   ResourceExhausted, PermissionDenied, Unavailable  The store, MPI, CUDA or NCCL failed.
//   DeadlineExceeded    A rank is absent, dead or stuck.
//   Unknown             The caller's own code threw.
//   Aborted             Another job cleared this save away, or replaced the checkpoint during each
//                       of several attempts to load it.
#pragma once

#include "absl/status/statusor.h"
#include "shardkeep/dcp/options.h"
#include "shardkeep/dcp/state.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

// Collective. Saves the ranks' states, which are maps and may have different keys, as one
// checkpoint in a folder that all ranks share. Tensors must not change during the call.
//
// After success the checkpoint is durable. After an error or a crash, the folder holds what it held
// before or, if the failure came while publishing, the new checkpoint, whole.
absl::StatusOr<SaveReport> Save(const State& state, const Location& location,
                                const SaveOptions& options = {});

// Collective. Loads a checkpoint into `state`, whatever the number of ranks and the layouts that
// saved it. The checkpoint may be native, or in any format that docs/other-formats.md lists. If the
// load passes data between ranks (see LoadMode), the rules at the top of transfer.h apply too.
//
// Tensors are filled in place. A map with entries is loaded key by key. A plain value, an empty map
// or a list without tensors is replaced by whatever was saved there, unless that is sharded.
//
// Keys, shapes and dtypes are checked on all ranks before anything changes. After an error, `state`
// is as it was unless StateModified(status) is true.
absl::StatusOr<LoadReport> Load(State& state, const Location& location,
                                const LoadOptions& options = {});

// Returns whether the load that failed with `status` may have changed tensors or objects of the
// state, which must then be loaded again.
bool StateModified(const absl::Status& status);

// Returns the saved state as a new tree, with whole tensors on the CPU. Not collective: no other
// rank is involved.
absl::StatusOr<State> Read(const Location& location, const ReadOptions& options = {});

}  // namespace shardkeep
