// TransportDriver passes the transfers of an exchange from the worker threads, which fill and empty
// buffers, to the thread that made the collective call, which alone may use the transport. The
// Pipeline in exchange.cc owns one.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/exchange/schedule.h"

namespace shardkeep {

class TransportDriver {
 public:
  // All three arguments must outlive the driver.
  TransportDriver(Operation& operation, Transport& transport, std::span<const Step> steps);

  // For worker threads. Has a step's transfers started after those of all earlier steps, and waits
  // until they finish. Returns Cancelled() if the driver is closed first. `memory` owns the
  // transfers' buffers, and is kept for as long as the transport may touch them.
  absl::Status Carry(const Step& step, std::vector<Transfer> transfers,
                     std::shared_ptr<const void> memory);
  // For any thread. Ends Serve with `outcome`: OK when all steps are done, or the error of one that
  // failed. Only the first call's outcome counts.
  void Close(const absl::Status& outcome);

  // Allocates the buffers that Recover may need. For a transport between GPUs, a worker thread must
  // call ReserveScratch before Open.
  absl::Status ReserveScratch();

  // Open, Serve and Recover are for the thread that made the collective call.

  // Collective. Waits until the transport has connected the ranks.
  absl::Status Open();
  // Starts and polls the transfers that workers pass to Carry, and keeps up the heartbeats, until
  // Close is called or the job fails. `busy` returns whether the workers have work that needs no
  // other rank (see Operation::Watch).
  absl::Status Serve(absl::FunctionRef<bool()> busy);

  // Collective. Ends every transfer that has started, after the operation has failed with
  // `verdict`, the error that all ranks return. Normally the ranks start the missing other ends,
  // with meaningless bytes, so that the next call can use the transport. If a rank is lost or the
  // transport has failed, aborts the transport instead. Returns whether the transport can still be
  // used.
  bool Recover(const absl::Status& verdict);

 private:
  // A step that has messages. `transfers` and `memory` are set when a worker calls Carry.
  struct PendingStep {
    const Step* step = nullptr;
    std::optional<std::vector<Transfer>> transfers;
    std::shared_ptr<const void> memory;
  };

  // Starts a group: transfers that the transport runs together, such as those of one step.
  absl::Status Start(std::vector<Transfer> group);
  // Polls the transport, and returns how many groups of transfers have finished since the last
  // poll.
  absl::StatusOr<int> Poll();
  // Sleeps a little, and less if a worker calls Carry or Close.
  void Pause();
  // Waits until no transfer is under way.
  absl::Status Await(Operation& operation);
  // Collective. Finds out which step each rank has reached, starts this rank's end of every
  // transfer that another rank has started, and waits for all of them.
  absl::Status Drain(Operation& cleanup);
  // Returns `failure` with a prefix that names the peers of the oldest step that is under way.
  absl::Status Blame(const absl::Status& failure) const;
  // Returns the error for a job in which no rank makes progress.
  absl::Status Standstill() const;

  Operation& operation_;
  Transport& transport_;

  // The members from here to `scratch_` need no lock: only the thread that made the collective call
  // uses them, apart from ReserveScratch before Open.
  //
  // How many groups of transfers have started and not finished.
  int under_way_ = 0;
  // Whether the transport has returned an error.
  bool broken_ = false;
  Channel::Clock::time_point last_event_ = Channel::Clock::now();
  // How many of `pending_steps_` have been started.
  size_t started_ = 0;
  // Two buffers for Drain: one to receive into, and one to send from.
  std::shared_ptr<std::vector<Buffer>> scratch_ = std::make_shared<std::vector<Buffer>>();

  std::mutex mutex_;
  std::condition_variable for_workers_;
  std::condition_variable for_caller_;
  // The steps that have messages, in order, and how many of them have finished.
  std::vector<PendingStep> pending_steps_;
  size_t finished_ = 0;
  // Whether Carry or Close has been called since Pause last looked.
  bool news_ = false;
  // The argument of the first Close, or nullopt before that.
  std::optional<absl::Status> outcome_;
};

}  // namespace shardkeep
