// One collective call: rounds through rank 0, work in between, and one outcome on every rank.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/channel.h"
#include "shardkeep/dcp/pipeline/workers.h"
#include "shardkeep/planner/description.h"

namespace shardkeep {

class Operation {
 public:
  using Step = absl::FunctionRef<absl::Status()>;
  // Runs on rank 0, as Work does, and makes the answer that every rank gets.
  template <typename Payloads>
  using Decide = absl::FunctionRef<absl::StatusOr<std::string>(const Payloads&)>;

  // Runs `body`, whose last act must be a round. An error or exception on any rank becomes the
  // result on all. A null `comm` is the default one.
  static absl::Status Run(std::shared_ptr<Communicator> comm, const RunOptions& options,
                          absl::FunctionRef<absl::Status(Operation&)> body);

  int rank() const { return comm_.rank(); }
  int size() const { return comm_.size(); }
  Session& session() { return comm_.session(); }
  Workers& workers() { return workers_; }
  Transport& host_transport() { return *comm_.transport(); }
  const RunOptions& options() const { return options_; }

  absl::StatusOr<std::string> Round(std::string payload, Decide<std::vector<std::string>> decide);
  // A round in which only one of the ranks that have equal payloads sends it.
  absl::StatusOr<std::string> DistinctRound(std::string payload,
                                            Decide<Grouped<std::string>> decide);
  // Every rank gets the items of all ranks, in rank order.
  absl::StatusOr<std::vector<std::string>> Collect(const std::vector<std::string>& items);
  // Every rank gets the greatest of the ranks' numbers at each position. Lists may differ in
  // length.
  absl::StatusOr<std::vector<int64_t>> Greatest(const std::vector<int64_t>& numbers);
  // Every rank gets what rank 0's `make` returns.
  absl::StatusOr<std::string> Announce(absl::FunctionRef<absl::StatusOr<std::string>()> make);
  // Takes payloads by the rank that they are for, and returns those for this rank by their sender.
  // Only a communicator of sockets passes them through rank 0.
  using Letters = std::map<int, std::string>;
  absl::StatusOr<Letters> Deliver(Letters letters);
  absl::Status Barrier();
  // Fails unless all ranks make the same call with the same terms: pairs of a name and a value.
  absl::Status Agree(std::string call,
                     const std::vector<std::pair<std::string, std::string>>& terms);
  // The same, and in the same round every rank gets the greatest of the ranks' numbers.
  absl::StatusOr<int64_t> AgreeOnGreatest(
      std::string call, const std::vector<std::pair<std::string, std::string>>& terms,
      int64_t number);

  // Runs anything that may be slow on another thread, while this one keeps up the heartbeats. If
  // the job fails meanwhile, the workers are cancelled. Never returns before `step` has.
  absl::Status Work(Step step);
  // For a loop that does as Work does: keeps up the heartbeats, reports progress, and returns the
  // verdict if there is one. `busy` says that the workers have work that needs no other rank.
  absl::Status Watch(bool busy);
  // Whether no rank has got work done for longer than the deadline.
  bool IsAtStandstill() const { return channel_.Standstill() > options_.timeouts.stalled; }
  // Runs the caller's own code on this thread.
  absl::Status Away(Step step);

  // Makes a failure of this rank the job's without waiting for `body` to return. Returns the
  // verdict.
  absl::Status Fail(const absl::Status& failure);

  // After a verdict other than DeadlineExceeded: runs `body` as another operation, to clean up. The
  // ranks agree on which rounds came before a verdict, so all can get here together.
  absl::Status Aftermath(absl::FunctionRef<absl::Status(Operation&)> body);

  // Notes that a transport was aborted, and may still touch the memory of this call.
  void Abandon() { abandoned_ = true; }
  bool abandoned() const { return abandoned_; }
  // Keeps memory for good in that case.
  void RetainIfAbandoned(std::shared_ptr<const void> owner);

  // Hands warnings to the caller's handler, on rank 0.
  void Warn(const std::vector<std::string>& warnings) const;

 private:
  Operation(Communicator& comm, const RunOptions& options);

  absl::Status Perform(absl::FunctionRef<absl::Status(Operation&)> body);

  Communicator& comm_;
  const RunOptions& options_;
  Channel channel_;
  Workers workers_;
  bool abandoned_ = false;
  // The workers' count when it was last seen to change, or when they last had nothing to do.
  int64_t ticks_ = 0;
  Channel::Clock::time_point moved_ = Channel::Clock::now();
};

// Hands a warning to the caller's handler.
void Warn(const RunOptions& options, const std::string& warning);

// Payloads that are lists.
std::string PackStrings(const std::vector<std::string>& items);
absl::StatusOr<std::vector<std::string>> UnpackStrings(std::string_view bytes);
std::string PackNumbers(const std::vector<int64_t>& items);
absl::StatusOr<std::vector<int64_t>> UnpackNumbers(std::string_view bytes);

}  // namespace shardkeep
