// PendingSave: the progress and result of a background save, shared between its thread and the
// threads that wait for it. SaveInBackground creates one, and SaveHandle, the Checkpointer and
// later calls on the communicator wait for it.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/options.h"

namespace shardkeep {

// Thread-safe, and must be owned by a shared_ptr. A normal exit of the process waits for every
// PendingSave that was started, and reports any failure that no call has returned. The Checkpointer
// also runs the pruning after a save as a PendingSave.
class PendingSave : public std::enable_shared_from_this<PendingSave> {
 public:
  // How far a save has got. A save passes the stages in this order, and may skip some.
  enum class Stage : uint8_t {
    kStarted,
    // The call that started the save may return.
    kReleased,
    // The caller's tensors are no longer read.
    kStaged,
    kDone,
  };

  // The outcome of a save.
  struct Ending {
    absl::StatusOr<SaveReport> result;
    // Whether the call that started the save returns the error itself, so that no later call does.
    bool told = false;
  };

  // Waits for every PendingSave of this process, as the exit of the process will. Stops early if
  // the calling thread is interrupted.
  static void AwaitAll();

  // `check` returns an error if a tensor that a deferred save still had to read has changed. It may
  // be null.
  explicit PendingSave(std::function<absl::Status()> check);

  // Call either Start or End, once. Start runs `body` on a new thread and ends the save with its
  // result; `body` is destroyed before any waiter learns that the save is done. End records the
  // outcome of a save that ran without a thread of its own.
  void Start(std::function<Ending()> body);
  void End(Ending ending);

  // Returns whether the calling process is a forked child of the one that started the save.
  bool is_inherited() const;

  // Advances the save to `stage`, unless it is further already, and wakes the waiters.
  void Reach(Stage stage);
  // Returns whether the save has reached `stage`. Always true in a forked child.
  bool HasReached(Stage stage);
  // Waits until the save has reached `stage`. OK does not mean that the save succeeded. Returns an
  // error if the calling thread is interrupted, and where the wait would never end: in a forked
  // child, and on the save's own thread.
  absl::Status Await(Stage stage);

  // Records that the call which started the save has been interrupted.
  void Interrupt() { interrupted_ = true; }
  bool interrupted() const { return interrupted_; }

  // Waits for kStaged, and returns the result of the constructor's `check`. Only the first call
  // runs the check, and later calls return the same result.
  absl::Status ConfirmStaged();

  // The functions from here on are for a save that is done.
  //
  // Returns the save's result, without counting a failure as reported to this rank.
  absl::StatusOr<SaveReport> result();
  // Returns the save's result, and counts a failure as reported to this rank.
  absl::StatusOr<SaveReport> TakeResult();
  // Returns the save's error, worded for a later call to report. OK if the save succeeded, or if
  // the call that started it returned the error.
  absl::Status failure();
  // Returns failure() and counts it as reported, or returns OK if it has been reported already.
  absl::Status TakeUntoldFailure();
  // Returns whether the call that started the save is the one to return its error (Ending::told).
  bool failed_in_call();

 private:
  class Registry;

  const pid_t process_;
  std::atomic<bool> interrupted_ = false;
  std::mutex mutex_;
  std::condition_variable advanced_;
  std::thread::id thread_;
  Stage stage_ = Stage::kStarted;
  std::function<absl::Status()> check_;
  absl::Status checked_;
  Ending ending_;
};

// Waits for the communicator's last background save, if there is one. Returns an error only if the
// wait fails, and not if the save does.
absl::Status AwaitLastSave(Communicator& comm);

}  // namespace shardkeep
