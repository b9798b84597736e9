// The queue of checkpoints that are on their way from the local tier to the run folder. LocalTier
// adds the same jobs on every rank, and the Promoter runs them one at a time, on a thread and a
// communicator of their own, so that a slow run folder holds up no save.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/dcp/tier/folder_lock.h"
#include "shardkeep/dcp/tier/local_checkpoint.h"

namespace shardkeep {

// The tag (see base/status.h) of a job's error that came after its checkpoint was committed.
inline constexpr char kAfterCommitTag[] = "shardkeep/after_commit";

// Thread-safe. Jobs are numbered from 1. A job that is required or has a score, and has failed, is
// *owed*: it is tried again after each later job that succeeds.
class Promoter {
 public:
  struct Job {
    std::shared_ptr<const LocalCheckpoint> checkpoint;
    // While a job waits, a newer one takes its place. That does not happen if the job is
    // `required`, or has a `score` and the newer one has none as low.
    bool required = false;
    std::optional<double> score;
    // How long to wait for the other ranks, if not for `timeouts.absent`.
    std::optional<std::chrono::milliseconds> patience;
    // Keeps other jobs from removing a checkpoint that an earlier job has left, and from copying it
    // as they resume.
    std::shared_ptr<FolderLock> claim;
  };
  // A collective function that carries a job out.
  using Perform = std::function<absl::Status(const Job&)>;

  Promoter(std::shared_ptr<Communicator> comm, RunOptions options, Perform perform)
      : comm_(std::move(comm)), options_(std::move(options)), perform_(std::move(perform)) {}
  Promoter(const Promoter&) = delete;
  Promoter& operator=(const Promoter&) = delete;
  ~Promoter();

  // Returns the job's number.
  int64_t Add(Job job);

  bool IsIdle() const;
  // Returns the checkpoints that are in the queue or owed.
  std::vector<std::shared_ptr<const LocalCheckpoint>> Checkpoints() const;
  void ForgetOwed();
  // Ends the claims of the jobs that are owed.
  void DropClaims();
  // Waits until the queue holds at most `most` checkpoints. Fails only if the wait is interrupted.
  absl::Status Await(size_t most = 0);

  // Returns the number of the first job whose failure no call has returned, or 0.
  int64_t FirstUntold() const;
  // Waits for a job, and returns its outcome. Call at most once for each job.
  absl::Status Tell(int64_t number);
  // Returns the first failure that no call has returned, and counts them all as returned.
  absl::Status TakeUntold();

 private:
  struct Failure {
    absl::Status status;
    // Reports the failure at exit. Null once a call has returned it.
    std::shared_ptr<PendingSave> untold;
  };

  // Starts the thread of the first job. The caller holds the mutex.
  void StartFirst();
  PendingSave::Ending RunFirst();
  absl::Status Run(const Job& job);
  // Notes whether `job` is owed after an attempt that ended with `status`. Returns that status in
  // the words for the user.
  absl::Status Settle(const Job& job, const absl::Status& status);
  // Waits until `is_enough`, which is called with the mutex held, or until the queue is empty.
  absl::Status AwaitUntil(const std::function<bool()>& is_enough);

  const std::shared_ptr<Communicator> comm_;
  const RunOptions options_;
  const Perform perform_;

  mutable std::mutex mutex_;
  // The first job is running. One that has been replaced stays, without its checkpoint, because
  // another rank may have begun it.
  std::deque<Job> queue_;
  std::vector<Job> owed_;
  int64_t ended_ = 0;
  // The thread of the job that was started last.
  std::shared_ptr<PendingSave> running_;
  std::map<int64_t, Failure> failures_;
};

}  // namespace shardkeep
