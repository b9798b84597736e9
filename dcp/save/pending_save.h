// What a background save shares with the threads that wait for it.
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

// Thread-safe. A normal exit waits for every one that was started. The pruning that follows a save
// is one too.
class PendingSave : public std::enable_shared_from_this<PendingSave> {
 public:
  enum class Stage : uint8_t {
    kStarted,
    // The call may return.
    kReleased,
    // The caller's tensors are no longer read.
    kStaged,
    kDone,
  };

  // What a background thread ends with.
  struct Ending {
    absl::StatusOr<SaveReport> result;
    // Whether the call that started the save returns its error.
    bool told = false;
  };

  // Waits for all of this process, as its exit will. It stops early if the thread is interrupted.
  static void AwaitAll();

  // `check` says whether tensors that were to stay as they are have done so. It may be null.
  explicit PendingSave(std::function<absl::Status()> check);

  // One of these is called, once. `body` is destroyed before anyone learns that it is done.
  void Start(std::function<Ending()> body);
  void End(Ending ending);

  // Whether this is a forked child of the process that started it.
  bool is_inherited() const;

  void Reach(Stage stage);
  bool HasReached(Stage stage);
  // An error where waiting would never end: in a forked child, and on the save's own thread. Also
  // if this thread is interrupted.
  absl::Status Await(Stage stage);

  // Says that the call which started the save has been interrupted.
  void Interrupt() { interrupted_ = true; }
  bool interrupted() const { return interrupted_; }

  // Waits for kStaged. The first call runs the check, and every call returns what that found.
  absl::Status ConfirmStaged();

  // The rest is for a save that is done.
  absl::StatusOr<SaveReport> result();
  absl::StatusOr<SaveReport> TakeResult();
  // The error as a later call reports it. OK if the starting call returned it.
  absl::Status failure();
  // The same, unless this rank has been told.
  absl::Status TakeUntoldFailure();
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

// Waits for the communicator's last background save, whatever its outcome.
absl::Status AwaitLastSave(Communicator& comm);

}  // namespace shardkeep
