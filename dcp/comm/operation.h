// One collective call: rounds through rank 0, work in between, and one outcome on every rank.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/channel.h"
#include "shardkeep/dcp/comm/payload.h"
#include "shardkeep/dcp/pipeline/workers.h"
#include "shardkeep/planner/description.h"

namespace shardkeep {

class Operation {
 public:
  using Step = absl::FunctionRef<absl::Status()>;
  // Makes the answer of a round from the ranks' payloads. It runs on rank 0, inside Work.
  template <typename Answer, typename Payloads>
  using Decide = std::type_identity_t<absl::FunctionRef<absl::StatusOr<Answer>(const Payloads&)>>;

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

  // Runs one round: every rank sends `own` to rank 0, and gets back what `decide` makes of all the
  // payloads, which are in rank order. payload.h lists the types that can travel.
  template <typename Answer, typename Payload>
  absl::StatusOr<Answer> Round(Payload own, Decide<Answer, std::vector<Payload>> decide) {
    const auto typed = [&](Strings& all) -> absl::StatusOr<std::string> {
      std::vector<Payload> payloads(all.size());
      for (size_t i = 0; i < all.size(); ++i)
        SK_RETURN_IF_ERROR(DecodePayload(all[i], payloads[i]));
      SK_ASSIGN_OR_RETURN(Answer answer, decide(payloads));
      return EncodePayload(std::move(answer));
    };
    SK_ASSIGN_OR_RETURN(std::string bytes, RoundOfBytes(EncodePayload(std::move(own)), typed));
    Answer answer{};
    SK_RETURN_IF_ERROR(DecodePayload(bytes, answer));
    return answer;
  }
  // Runs a round for large payloads: of the ranks whose payloads are equal, only one sends its own.
  template <typename Answer, typename Payload>
  absl::StatusOr<Answer> DistinctRound(Payload own, Decide<Answer, Grouped<Payload>> decide) {
    std::string bytes = EncodePayload(std::move(own));
    Grouped<Payload> grouped;
    SK_ASSIGN_OR_RETURN(const std::vector<int64_t> senders, ChooseSenders(bytes, grouped.group_of));
    return Round<Answer>(std::move(bytes), [&](const Strings& all) -> absl::StatusOr<Answer> {
      for (const int64_t sender : senders) {
        std::string theirs = all[sender];
        SK_RETURN_IF_ERROR(DecodePayload(theirs, grouped.distinct.emplace_back()));
      }
      return decide(grouped);
    });
  }
  // Runs a round in which every rank gets what `make` returns on rank 0.
  template <typename Answer>
  absl::StatusOr<Answer> Announce(absl::FunctionRef<absl::StatusOr<Answer>()> make) {
    return Round<Answer>(std::string(), [&](const Strings& /*nothing*/) { return make(); });
  }
  // Runs a round whose only answer is the status that `take` returns on rank 0.
  template <typename Payload>
  absl::Status Report(
      Payload own,
      std::type_identity_t<absl::FunctionRef<absl::Status(const std::vector<Payload>&)>> take) {
    return Round<std::string>(std::move(own),
                              [&](const auto& all) -> absl::StatusOr<std::string> {
                                SK_RETURN_IF_ERROR(take(all));
                                return "";
                              })
        .status();
  }
  // Runs `step` on rank 0 once every rank is here, and gives every rank its status.
  absl::Status OnRank0(Step step);
  // Every rank gets the items of all ranks, in rank order.
  absl::StatusOr<std::vector<std::string>> Collect(const std::vector<std::string>& items);
  // Every rank gets the greatest of the ranks' numbers at each position. Lists may differ in
  // length.
  absl::StatusOr<std::vector<int64_t>> Greatest(const std::vector<int64_t>& numbers);
  // Sends letters straight to other ranks. Takes serialized payloads by the rank that they are for,
  // and returns the payloads for this rank by their sender. Only a communicator of sockets passes
  // letters through rank 0.
  using Letters = std::map<int, std::string>;
  absl::StatusOr<Letters> Deliver(Letters letters);
  absl::Status Barrier();
  // Fails unless all ranks make the same call with the same terms: pairs of a name and a value.
  absl::Status Agree(std::string call, const NamedValues& terms);
  // The same, and in the same round every rank gets the greatest of the ranks' numbers.
  absl::StatusOr<int64_t> AgreeOnGreatest(std::string call, const NamedValues& terms,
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
  using Strings = std::vector<std::string>;

  Operation(Communicator& comm, const RunOptions& options);

  absl::StatusOr<std::string> RoundOfBytes(
      std::string own, absl::FunctionRef<absl::StatusOr<std::string>(Strings&)> decide);
  // Returns the lowest rank of each group of ranks with equal payloads, and clears `own` on the
  // other ranks. On rank 0 it also gives each rank's group.
  absl::StatusOr<std::vector<int64_t>> ChooseSenders(std::string& own, std::vector<int>& group_of);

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

}  // namespace shardkeep
