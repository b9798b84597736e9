// Saving in the background, for trainers that go on with the next step while a checkpoint is
// written. The Python package's async_save calls SaveAsync, and Checkpointer::Save returns the same
// SaveHandle.
//
// A communicator runs one background save at a time. A collective call that saves or reads a
// checkpoint first waits for that save, and so does a normal exit of the process, even after
// MPI_Finalize. The background threads never touch MPI or NCCL. They talk over sockets of their
// own, which the first background save connects.
//
// The failure of a background save is never lost. A rank is "told" of a failure when Result or
// FinishSaves returns it there. Unless every rank has been told, the next Save or SaveAsync fails
// on every rank and saves nothing. The failure of a Checkpointer's save fails that Checkpointer's
// next save, and no other. A process that exits without having been told prints the error, and its
// exit status is 1.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/options.h"
#include "shardkeep/dcp/state.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

class PendingSave;

// A handle of one background save. None of its functions is collective. Destroying the handle does
// not stop the save.
class SaveHandle {
 public:
  // Internal: users get a handle from SaveAsync or Checkpointer::Save.
  explicit SaveHandle(std::shared_ptr<PendingSave> save) : save_(std::move(save)) {}

  // Waits until the save has stopped reading the state's tensors, so that all of them may change.
  // Also returns if the save has failed. After a deferred save, call WaitStaged before the
  // optimizer's step.
  void WaitStaged() const;
  // Returns whether Result would return at once. Ranks may get different answers, so do not branch
  // on the answer.
  bool Done() const;
  // Waits for the save to end, and returns its report or error, as Save would. The outcome is the
  // same on every rank.
  absl::StatusOr<SaveReport> Result() const;
  // Internal, for shardkeep.compat. Waits and returns as Result does, but this rank does not count
  // as told of a failure.
  absl::StatusOr<SaveReport> Peek() const;

 private:
  std::shared_ptr<PendingSave> save_;
};

// Collective. Saves `state` as Save does, but returns once this rank has copied what it is to
// write. The state may then change, or be destroyed. A mistake in the state, the options or the
// path is an error of this call. Any later error comes from the handle's Result.
//
// With `options.deferred`, the parameters and state of the optimizers in `state` are copied after
// the call has returned, and must stay as they are until WaitStaged returns. If one changes
// earlier, the save fails with FailedPrecondition. A call that is deferred or has `device_memory`
// need not wait for the other ranks, so all its errors come from the handle.
absl::StatusOr<SaveHandle> SaveAsync(const State& state, const Location& location,
                                     const SaveOptions& options = {});

// Not collective. Waits for the background save of `comm`, and frees the host, pinned and GPU
// memory that is kept for later calls, with Shardkeep's own NCCL communicator. Returns the save's
// failure, unless this rank has already been told of it. A null `comm` means
// Communicator::Default().
absl::Status FinishSaves(std::shared_ptr<Communicator> comm = nullptr);

}  // namespace shardkeep
