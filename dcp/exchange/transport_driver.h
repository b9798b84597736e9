// The hand-over between the workers, who fill and empty buffers, and the caller's thread, which
// alone may use the transport.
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
  TransportDriver(Operation& operation, Transport& transport, std::span<const Step> steps);

  // For workers. Starts a step's transfers after those of all earlier steps, and waits for them.
  // `memory` owns their buffers, and is kept for as long as the transport may touch them.
  absl::Status Carry(const Step& step, std::vector<Transfer> transfers,
                     std::shared_ptr<const void> memory);
  // For workers: all steps are done, or one has failed. The first outcome counts.
  void Close(const absl::Status& outcome);

  // Takes the buffers that Recover may need. For a transport between GPUs, a worker must do that
  // before Open.
  absl::Status ReserveScratch();

  // The rest is for the caller's thread.

  // Collective. Waits until the transport has connected the ranks.
  absl::Status Open();
  // Runs until it is closed or the job fails. `busy` is as for Operation::Watch.
  absl::Status Serve(absl::FunctionRef<bool()> busy);

  // Collective, after a verdict. Ends every transfer that has started: by starting its other end,
  // with bytes that mean nothing, which leaves the transport fit for the next call; or, if a rank
  // is lost or the transport has failed, by aborting it. Returns whether it is still fit.
  bool Recover(const absl::Status& verdict);

 private:
  struct Consignment {
    const Step* step = nullptr;
    std::optional<std::vector<Transfer>> transfers;
    std::shared_ptr<const void> memory;
  };

  absl::Status Start(std::vector<Transfer> group);
  // Returns how many groups have finished.
  absl::StatusOr<int> Poll();
  // Sleeps a little, or until a worker has news.
  void Pause();
  // Waits until no group is under way.
  absl::Status Await(Operation& operation);
  absl::Status Drain(Operation& aftermath);
  // Names the ranks of the oldest step that is under way.
  absl::Status Blame(const absl::Status& failure) const;
  absl::Status Standstill() const;

  Operation& operation_;
  Transport& transport_;

  // On the caller's thread only.
  int under_way_ = 0;
  bool broken_ = false;
  Channel::Clock::time_point last_event_ = Channel::Clock::now();
  size_t started_ = 0;
  // For Drain: one to receive into, and one to send from.
  std::shared_ptr<std::vector<Buffer>> scratch_ = std::make_shared<std::vector<Buffer>>();

  std::mutex mutex_;
  std::condition_variable for_workers_;
  std::condition_variable for_caller_;
  // The steps that have messages.
  std::vector<Consignment> consignments_;
  size_t finished_ = 0;
  bool news_ = false;
  std::optional<absl::Status> outcome_;
};

}  // namespace shardkeep
