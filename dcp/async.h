// Saving in the background.
//
// A communicator has one such save at a time. A collective call that saves or reads a checkpoint
// first waits for it, as does a normal exit, even after MPI_Finalize. The background threads never
// touch MPI or NCCL. They talk over sockets of their own, which the first call connects.
//
// A failure is never lost. Unless every rank has been told of it, by Result or FinishSaves, it
// fails the next Save or SaveAsync on every rank, which then saves nothing. The failure of a
// Checkpointer's save fails that Checkpointer's next save, and no other. A process that exits
// without having been told prints the error, and its exit status is 1.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/options.h"
#include "shardkeep/dcp/state.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

class PendingSave;

// None of its functions is collective. Dropping it does not stop the save.
class SaveHandle {
 public:
  // Internal.
  explicit SaveHandle(std::shared_ptr<PendingSave> save) : save_(std::move(save)) {}

  // Returns once every tensor may change, which is also so when the save has failed. After a
  // deferred save, call it before the optimizer's step.
  void WaitStaged() const;
  // Whether Result would return at once. Ranks may differ in that, so do not branch on it.
  bool Done() const;
  // Waits for the outcome, which is as Save's and the same on every rank.
  absl::StatusOr<SaveReport> Result() const;
  // Internal. The same for an onlooker: a failure does not count as told.
  absl::StatusOr<SaveReport> Peek() const;

 private:
  std::shared_ptr<PendingSave> save_;
};

// Collective. As Save, but returns once this rank has copied what it is to write. The state may
// then change, or be destroyed. What is wrong with the state, the options or the path is an error
// of this call, and anything later is the handle's.
//
// With `deferred`, the parameters and state of the optimizers in `state` are copied after the call
// has returned, and must stay as they are until WaitStaged. If one changes earlier, the save fails
// with FailedPrecondition. Such a call need not wait for other ranks, so the handle has all errors.
absl::StatusOr<SaveHandle> SaveAsync(const State& state, const Location& location,
                                     const SaveOptions& options = {});

// Not collective. Waits for the communicator's background save, and frees the memory that is kept
// for the next. Returns its failure, unless this rank has been told of that.
absl::Status FinishSaves(std::shared_ptr<Communicator> comm = nullptr);

}  // namespace shardkeep
