// Operation: one rank's view of a collective call. A call consists of rounds, up the tree of ranks
// to rank 0 and down again, with local work in between, and has one outcome on every rank. Saves,
// loads, exchanges, exports, the tools and the Checkpointer all run inside Operation::Run.
//
// The functions that run rounds, from Round to AgreeOnGreatest, are collective: every rank must
// call the same ones in the same order, on the thread that called Run. When a rank fails, the job
// settles on one error for all ranks, which is called the verdict.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <type_traits>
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
  // A function that makes the answer of a round from the ranks' payloads. It runs on rank 0, on the
  // thread that Work starts. Also a function that merges payloads, on any rank.
  template <typename Answer, typename Payloads>
  using Decide = std::type_identity_t<absl::FunctionRef<absl::StatusOr<Answer>(const Payloads&)>>;

  // Collective. Runs `body` as one operation. An error or exception on any rank becomes the result
  // on all ranks. The last act of `body` must be a round, or the other ranks could miss a late
  // error. A null `comm` means Communicator::Default(). Fails if another call is using `comm`.
  static absl::Status Run(std::shared_ptr<Communicator> comm, const RunOptions& options,
                          absl::FunctionRef<absl::Status(Operation&)> body);
  // Collective. Does what Run does, and returns the value that `body` has returned on this rank.
  template <typename T>
  static absl::StatusOr<T> RunWithResult(std::shared_ptr<Communicator> comm,
                                         const RunOptions& options,
                                         absl::FunctionRef<absl::StatusOr<T>(Operation&)> body) {
    absl::StatusOr<T> result;
    SK_RETURN_IF_ERROR(Run(std::move(comm), options, [&](Operation& operation) {
      result = body(operation);
      return result.status();
    }));
    return result;
  }

  int rank() const { return comm_.rank(); }
  int size() const { return comm_.size(); }
  Session& session() { return comm_.session(); }
  const RankTree& tree() const { return channel_.tree(); }
  Workers& workers() { return workers_; }
  Transport& host_transport() { return *comm_.transport(); }
  const RunOptions& options() const { return options_; }

  // Runs one round: every rank sends `own` to rank 0, and gets back what `decide` makes of all the
  // payloads, of which equal ones travel and are given once. payload.h lists the types that can
  // travel.
  template <typename Answer, typename Payload>
  absl::StatusOr<Answer> DistinctRound(
      const Payload& own,
      std::type_identity_t<absl::FunctionRef<absl::StatusOr<Answer>(Grouped<Payload>)>> decide) {
    const auto open = [&](std::string& bundle) -> absl::StatusOr<Answer> {
      SK_ASSIGN_OR_RETURN(Grouped<std::string> all, OpenBundle(bundle));
      Grouped<Payload> typed{.group_of = std::move(all.group_of)};
      for (std::string& bytes : all.distinct) {
        SK_RETURN_IF_ERROR(DecodePayload(bytes, typed.distinct.emplace_back()));
      }
      return decide(std::move(typed));
    };
    return RoundOfBytes<Answer>(BundleOf(EncodePayload(own)), JoinBundles, open);
  }
  // Runs a round in which `decide` gets every rank's payload, in rank order.
  template <typename Answer, typename Payload>
  absl::StatusOr<Answer> Round(const Payload& own, Decide<Answer, std::vector<Payload>> decide) {
    return DistinctRound<Answer>(own, [&](const Grouped<Payload>& all) {
      std::vector<Payload> payloads;
      payloads.reserve(all.group_of.size());
      for (const int group : all.group_of) payloads.push_back(all.distinct[group]);
      return decide(payloads);
    });
  }
  // Runs a round whose payloads are merged on their way, so that rank 0 has no more work than any
  // other rank. `merge` makes one payload of several, which are in rank order and may be its own
  // results. `decide` gets the payload of the whole job.
  template <typename Answer, typename Payload>
  absl::StatusOr<Answer> MergingRound(const Payload& own,
                                      Decide<Payload, std::vector<Payload>> merge,
                                      Decide<Answer, Payload> decide) {
    const auto join = [&](Strings& parts) -> absl::StatusOr<std::string> {
      std::vector<Payload> payloads(parts.size());
      for (size_t i = 0; i < parts.size(); ++i)
        SK_RETURN_IF_ERROR(DecodePayload(parts[i], payloads[i]));
      SK_ASSIGN_OR_RETURN(Payload merged, merge(payloads));
      return EncodePayload(std::move(merged));
    };
    const auto open = [&](std::string& bytes) -> absl::StatusOr<Answer> {
      Payload all{};
      SK_RETURN_IF_ERROR(DecodePayload(bytes, all));
      return decide(all);
    };
    return RoundOfBytes<Answer>(EncodePayload(own), join, open);
  }
  // Runs a round in which every rank gets what `make` returns on rank 0.
  template <typename Answer>
  absl::StatusOr<Answer> Announce(absl::FunctionRef<absl::StatusOr<Answer>()> make) {
    return RoundOfBytes<Answer>(
        "", [](Strings& /*nothing*/) { return std::string(); },
        [&](std::string& /*nothing*/) { return make(); });
  }
  // Runs a round whose only answer is the status that `take` returns on rank 0.
  template <typename Payload>
  absl::Status Report(
      const Payload& own,
      std::type_identity_t<absl::FunctionRef<absl::Status(const std::vector<Payload>&)>> take) {
    const auto decide = [&](const auto& all) -> absl::StatusOr<std::string> {
      SK_RETURN_IF_ERROR(take(all));
      return "";
    };
    return Round<std::string>(own, decide).status();
  }
  // Runs `step` on rank 0 once every rank has called OnRank0, and returns its status on every rank.
  absl::Status OnRank0(Step step);
  // Returns, on every rank, the items of all ranks in rank order.
  absl::StatusOr<std::vector<std::string>> Collect(const std::vector<std::string>& items);
  // Returns, on every rank, the greatest of the ranks' numbers at each position. The lists may
  // differ in length: {1, 5} and {3} give {3, 5}.
  absl::StatusOr<std::vector<int64_t>> Greatest(const std::vector<int64_t>& numbers);
  // Deliver sends letters: payloads that go straight from one rank to another. It takes serialized
  // payloads by the rank that they are for, and returns the payloads for this rank by their sender.
  // A communicator of sockets passes letters along the tree of ranks.
  using Letters = std::map<int, std::string>;
  absl::StatusOr<Letters> Deliver(Letters letters);
  absl::Status Barrier();
  // Returns InvalidArgument unless all ranks pass the same `call` and the same `terms`, which are
  // the names and values of the call's arguments. The error names a term that differs.
  absl::Status Agree(std::string call, const NamedValues& terms);
  // Checks the call and its terms as Agree does, and in the same round returns the greatest of the
  // ranks' numbers.
  absl::StatusOr<int64_t> AgreeOnGreatest(std::string call, const NamedValues& terms,
                                          int64_t number);

  // Runs `step`, which may be slow, on another thread, while the calling thread keeps up the
  // heartbeats. If the job fails meanwhile, cancels the workers and returns the verdict. Never
  // returns before `step` has. Not collective.
  absl::Status Work(Step step);
  // Does what Work does, for a `step` that returns a StatusOr, and returns the step's value.
  template <typename Function>
  std::invoke_result_t<Function> WorkWithResult(Function step) {
    std::invoke_result_t<Function> result;
    SK_RETURN_IF_ERROR(Work([&] {
      result = step();
      return result.status();
    }));
    return result;
  }

  // Sends heartbeats and reports progress, for a caller that waits in a loop of its own instead of
  // in Work. Returns the verdict if there is one. `busy` says that the workers have work that needs
  // no other rank; if such work stalls for `timeouts.stalled`, returns DeadlineExceeded.
  absl::Status Watch(bool busy);
  // Returns whether no rank has got work done for longer than `timeouts.stalled`.
  bool IsAtStandstill() const { return channel_.Standstill() > options_.timeouts.stalled; }
  // Runs `step`, which calls the user's code, on the calling thread. No heartbeats are sent
  // meanwhile, so the other ranks allow this rank `timeouts.absent` instead of `timeouts.silent`.
  absl::Status Away(Step step);

  // Reports this rank's `failure` to the job at once, without waiting for the body of Run to
  // return, and cancels the workers. Returns the verdict, which may be another rank's failure.
  absl::Status Fail(const absl::Status& failure);

  // Collective. Runs `body` as another operation, to clean up after a verdict other than
  // DeadlineExceeded. The ranks agree on which rounds came before a verdict, so all of them can
  // make this call together.
  absl::Status RunCleanup(absl::FunctionRef<absl::Status(Operation&)> body);

  // Notes that a transport was aborted, and may still touch the memory of this call.
  void Abandon() { abandoned_ = true; }
  bool abandoned() const { return abandoned_; }
  // If Abandon was called, keeps `owner` alive for as long as the communicator, so that the aborted
  // transport cannot touch freed memory.
  void RetainIfAbandoned(std::shared_ptr<const void> owner);

  // Passes each warning to RunOptions::on_warning on rank 0. Does nothing on other ranks.
  void Warn(const std::vector<std::string>& warnings) const;

 private:
  using Strings = std::vector<std::string>;

  Operation(Communicator& comm, const RunOptions& options);

  using Join = absl::FunctionRef<absl::StatusOr<std::string>(Strings&)>;
  using Conclude = absl::FunctionRef<absl::StatusOr<std::string>(std::string&)>;

  // The first half of a round. Joins `own` with the children's payloads, and sends the result up.
  // Returns the answer: on rank 0 what `conclude` makes of the result, and elsewhere the parent's
  // next payload. The caller must pass the answer down.
  absl::StatusOr<std::string> Ask(std::string own, Join join, Conclude conclude);

  template <typename Answer>
  absl::StatusOr<Answer> RoundOfBytes(
      std::string own, Join join, absl::FunctionRef<absl::StatusOr<Answer>(std::string&)> decide) {
    const auto conclude = [&](std::string& all) -> absl::StatusOr<std::string> {
      SK_ASSIGN_OR_RETURN(Answer answer, decide(all));
      return EncodePayload(std::move(answer));
    };
    SK_ASSIGN_OR_RETURN(std::string bytes, Ask(std::move(own), join, conclude));
    SK_RETURN_IF_ERROR(channel_.SendDown(bytes));
    Answer answer{};
    SK_RETURN_IF_ERROR(DecodePayload(bytes, answer));
    return answer;
  }

  // Runs a round that returns how many ranks have a letter for this one.
  absl::StatusOr<int64_t> CountSenders(const Letters& letters);

  // Runs `body`, turns its error into the verdict, and flushes the channel.
  absl::Status Perform(absl::FunctionRef<absl::Status(Operation&)> body);

  Communicator& comm_;
  const RunOptions& options_;
  Channel channel_;
  Workers workers_;
  bool abandoned_ = false;
  // The last value of Workers::ticks that Watch saw, and when that count last changed or the
  // workers last had nothing to do.
  int64_t ticks_ = 0;
  Channel::Clock::time_point moved_ = Channel::Clock::now();
};

// Passes a warning to `options.on_warning`. Prints it to stderr if there is no handler, or if the
// handler throws.
void Warn(const RunOptions& options, const std::string& warning);

}  // namespace shardkeep
