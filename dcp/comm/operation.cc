#include "shardkeep/dcp/comm/operation.h"

#include <algorithm>
#include <cstdio>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/interner.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/proto/control.pb.h"

namespace shardkeep {
namespace {

using Payloads = std::vector<std::string>;
using std::chrono::milliseconds;

constexpr milliseconds kWatchInterval(10);

absl::Status CheckOptions(const RunOptions& options) {
  if (options.threads.value_or(1) < 1)
    return absl::InvalidArgumentError("`threads` must be at least 1");
  if (options.memory < kLeastMemory) {
    return absl::InvalidArgumentError(
        absl::StrCat("the memory budget must be at least ", HumanBytes(kLeastMemory)));
  }
  const Timeouts& limits = options.timeouts;
  if (std::min({limits.absent, limits.silent, limits.stalled}) <= milliseconds(0)) {
    return absl::InvalidArgumentError("timeouts must be positive");
  }
  return absl::OkStatus();
}

}  // namespace

Operation::Operation(Communicator& comm, const RunOptions& options)
    : comm_(comm),
      options_(options),
      channel_(comm, CheckOptions(options).ok() ? options.timeouts : Timeouts()),
      workers_(options.threads, options.memory) {}

absl::Status Operation::Run(std::shared_ptr<Communicator> comm, const RunOptions& options,
                            absl::FunctionRef<absl::Status(Operation&)> body) {
  return Guarded([&]() -> absl::Status {
    SK_ASSIGN_OR_RETURN(comm, OrDefault(std::move(comm)));
    if (comm->session().busy.exchange(true)) {
      return absl::InvalidArgumentError("the communicator is in use by another call");
    }
    const absl::Cleanup release = [&] { comm->session().busy = false; };
    return Operation(*comm, options).Perform(body);
  });
}

absl::Status Operation::Perform(absl::FunctionRef<absl::Status(Operation&)> body) {
  absl::Status status = CheckOptions(options_);
  if (status.ok()) status = Guarded([&] { return body(*this); });
  if (!status.ok()) status = Fail(status);
  channel_.Flush();
  return status;
}

absl::Status Operation::Aftermath(absl::FunctionRef<absl::Status(Operation&)> body) {
  RunOptions quiet{.timeouts = options_.timeouts};
  // Every rank was there a moment ago.
  quiet.timeouts.absent = quiet.timeouts.silent;
  return Operation(comm_, quiet).Perform(body);
}

void Operation::RetainIfAbandoned(std::shared_ptr<const void> owner) {
  if (abandoned_) session().retained.push_back(std::move(owner));
}

absl::Status Operation::Fail(const absl::Status& failure) {
  workers_.Cancel();
  return channel_.Fail(size() == 1 ? failure : Within(absl::StrCat("rank ", rank()), failure));
}

absl::StatusOr<std::string> Operation::Round(std::string payload, Decide<Payloads> decide) {
  if (rank() != 0) {
    SK_RETURN_IF_ERROR(channel_.Send(std::move(payload)));
    SK_ASSIGN_OR_RETURN(Payloads answer, channel_.Receive());
    return std::move(answer[0]);
  }
  SK_ASSIGN_OR_RETURN(Payloads payloads, channel_.Receive());
  payloads[0] = std::move(payload);
  absl::StatusOr<std::string> answer;
  SK_RETURN_IF_ERROR(Work([&] {
    answer = decide(payloads);
    return absl::OkStatus();
  }));
  // What `decide` finds is about the job, so it is not put down to rank 0.
  if (!answer.ok()) return channel_.Fail(answer.status());
  SK_RETURN_IF_ERROR(channel_.Send(*answer));
  return answer;
}

absl::StatusOr<std::string> Operation::DistinctRound(std::string payload,
                                                     Decide<Grouped<std::string>> decide) {
  std::string digest;
  AppendFixed64(Checksum(payload), digest);
  AppendFixed64(payload.size(), digest);
  Grouped<std::string> grouped;
  SK_ASSIGN_OR_RETURN(const std::string chosen, Round(digest, [&](const Payloads& digests) {
                        Interner<std::string> groups;
                        std::vector<int64_t> senders;
                        for (int r = 0; r < size(); ++r) {
                          const auto [group, added] = groups.Add(digests[r]);
                          grouped.group_of.push_back(group);
                          if (added) senders.push_back(r);
                        }
                        return PackNumbers(senders);
                      }));
  SK_ASSIGN_OR_RETURN(const std::vector<int64_t> senders, UnpackNumbers(chosen));
  if (!std::ranges::binary_search(senders, rank())) payload.clear();
  return Round(std::move(payload), [&](const Payloads& payloads) {
    for (const int64_t sender : senders) grouped.distinct.push_back(payloads[sender]);
    return decide(grouped);
  });
}

absl::StatusOr<Payloads> Operation::Collect(const Payloads& items) {
  // Joined messages parse as one whose lists are joined.
  SK_ASSIGN_OR_RETURN(const std::string all, Round(PackStrings(items), [](const Payloads& lists) {
                        std::string joined;
                        for (const std::string& list : lists) joined += list;
                        return joined;
                      }));
  return UnpackStrings(all);
}

absl::StatusOr<std::vector<int64_t>> Operation::Greatest(const std::vector<int64_t>& numbers) {
  const auto combine = [](const Payloads& lists) -> absl::StatusOr<std::string> {
    std::vector<int64_t> greatest;
    for (const std::string& list : lists) {
      SK_ASSIGN_OR_RETURN(const std::vector<int64_t> theirs, UnpackNumbers(list));
      greatest.resize(std::max(greatest.size(), theirs.size()), INT64_MIN);
      for (size_t i = 0; i < theirs.size(); ++i) greatest[i] = std::max(greatest[i], theirs[i]);
    }
    return PackNumbers(greatest);
  };
  SK_ASSIGN_OR_RETURN(const std::string answer, Round(PackNumbers(numbers), combine));
  return UnpackNumbers(answer);
}

absl::StatusOr<std::string> Operation::Announce(
    absl::FunctionRef<absl::StatusOr<std::string>()> make) {
  return Round("", [&](const Payloads& /*nothing*/) { return make(); });
}

absl::StatusOr<Operation::Letters> Operation::Deliver(Letters letters) {
  std::vector<int64_t> addressees;
  for (const auto& [to, payload] : letters) addressees.push_back(to);
  const auto count = [&](const Payloads& lists) -> absl::StatusOr<std::string> {
    std::vector<int64_t> counts(size(), 0);
    for (const std::string& list : lists) {
      SK_ASSIGN_OR_RETURN(const std::vector<int64_t> ranks, UnpackNumbers(list));
      for (const int64_t to : ranks) ++counts.at(to);
    }
    return PackNumbers(counts);
  };
  // The round also keeps these letters apart from those of the last delivery.
  SK_ASSIGN_OR_RETURN(const std::string answer, Round(PackNumbers(addressees), count));
  SK_ASSIGN_OR_RETURN(const std::vector<int64_t> counts, UnpackNumbers(answer));
  for (auto& [to, payload] : letters)
    SK_RETURN_IF_ERROR(channel_.SendLetter(to, std::move(payload)));
  SK_ASSIGN_OR_RETURN(auto received, channel_.ReceiveLetters(counts.at(rank())));
  letters.clear();
  for (auto& [from, payload] : received) letters[from] = std::move(payload);
  return letters;
}

absl::Status Operation::Barrier() { return Collect({}).status(); }

absl::Status Operation::Agree(std::string call,
                              const std::vector<std::pair<std::string, std::string>>& terms) {
  return AgreeOnGreatest(std::move(call), terms, 0).status();
}

absl::StatusOr<int64_t> Operation::AgreeOnGreatest(
    std::string call, const std::vector<std::pair<std::string, std::string>>& terms,
    int64_t number) {
  Payloads values = {std::move(call)};
  for (const auto& [name, value] : terms) values.push_back(value);
  const auto compare = [&](const Payloads& payloads) -> absl::StatusOr<std::string> {
    const auto packed = [&](int r) { return std::string_view(payloads[r]).substr(sizeof number); };
    int64_t greatest = number;
    for (int r = 1; r < size(); ++r) {
      greatest = std::max(greatest, static_cast<int64_t>(Fixed64(payloads[r])));
      if (packed(r) == packed(0)) continue;
      SK_ASSIGN_OR_RETURN(const Payloads theirs, UnpackStrings(packed(r)));
      const auto at = std::ranges::mismatch(values, theirs).in1 - values.begin();
      return absl::InvalidArgumentError(absl::StrCat(
          "the ranks disagree on ", at == 0 ? "the call" : terms.at(at - 1).first, ": rank 0 has ",
          Quoted(values.at(at)), " and rank ", r, " has ", Quoted(theirs.at(at))));
    }
    std::string answer;
    AppendFixed64(greatest, answer);
    return answer;
  };
  std::string payload;
  AppendFixed64(number, payload);
  SK_ASSIGN_OR_RETURN(const std::string answer, Round(payload + PackStrings(values), compare));
  return static_cast<int64_t>(Fixed64(answer));
}

absl::Status Operation::Watch(bool busy) {
  SK_RETURN_IF_ERROR(channel_.Pump());
  const auto now = Channel::Clock::now();
  if (!busy) moved_ = now;
  if (const int64_t latest = workers_.ticks(); latest != ticks_) {
    ticks_ = latest;
    moved_ = now;
    channel_.NoteProgress();
    if (options_.on_progress && workers_.expected() > 0) {
      options_.on_progress(workers_.done(), workers_.expected());
    }
  }
  if (std::chrono::duration_cast<milliseconds>(now - moved_) > options_.timeouts.stalled) {
    return absl::DeadlineExceededError("its storage or GPU has made no progress for " +
                                       Seconds(options_.timeouts.stalled));
  }
  return absl::OkStatus();
}

absl::Status Operation::Work(Step step) {
  moved_ = Channel::Clock::now();
  std::future<absl::Status> result = std::async(std::launch::async, [&] { return Guarded(step); });
  for (bool finished = false; !finished;) {
    finished = result.wait_for(kWatchInterval) == std::future_status::ready;
    const absl::Status watched = Guarded([&] { return Watch(true); });
    if (!watched.ok()) {
      absl::Status verdict = Fail(watched);
      result.wait();
      return verdict;
    }
  }
  return result.get();
}

absl::Status Operation::Away(Step step) {
  SK_RETURN_IF_ERROR(channel_.GoAway());
  return Guarded(step);
}

void Operation::Warn(const std::vector<std::string>& warnings) const {
  if (rank() != 0) return;
  for (const std::string& warning : warnings) shardkeep::Warn(options_, warning);
}

void Warn(const RunOptions& options, const std::string& warning) {
  // The outcome is settled, so a handler that throws only loses its turn.
  const auto handle = [&] {
    options.on_warning(warning);
    return absl::OkStatus();
  };
  if (!options.on_warning || !Guarded(handle).ok()) {
    std::fputs(absl::StrCat("shardkeep: warning: ", warning, "\n").c_str(), stderr);
  }
}

std::string PackStrings(const Payloads& items) {
  proto::Strings message;
  for (const std::string& item : items) message.add_items(item);
  return message.SerializeAsString();
}

absl::StatusOr<Payloads> UnpackStrings(std::string_view bytes) {
  proto::Strings message;
  SK_RETURN_IF_ERROR(Parse(bytes, "a message between ranks", message));
  return Payloads(message.items().begin(), message.items().end());
}

std::string PackNumbers(const std::vector<int64_t>& items) {
  proto::Numbers message;
  message.mutable_items()->Add(items.begin(), items.end());
  return message.SerializeAsString();
}

absl::StatusOr<std::vector<int64_t>> UnpackNumbers(std::string_view bytes) {
  proto::Numbers message;
  SK_RETURN_IF_ERROR(Parse(bytes, "a message between ranks", message));
  return std::vector<int64_t>(message.items().begin(), message.items().end());
}

}  // namespace shardkeep
