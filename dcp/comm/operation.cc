#include "shardkeep/dcp/comm/operation.h"

#include <algorithm>
#include <cstdio>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/proto/control.pb.h"

namespace shardkeep {
namespace {

using Numbers = std::vector<int64_t>;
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
    const absl::Cleanup release = [&] {
      comm->session().ReleaseIdleTransport();
      comm->session().busy = false;
    };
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

absl::Status Operation::RunCleanup(absl::FunctionRef<absl::Status(Operation&)> body) {
  RunOptions quiet{.timeouts = options_.timeouts};
  // Every rank was in the failed call a moment ago, so none needs the long deadline for joining.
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

absl::StatusOr<std::string> Operation::Ask(std::string own, Join join, Conclude conclude) {
  Strings parts;
  parts.push_back(std::move(own));
  for (const int child : tree().children()) {
    SK_ASSIGN_OR_RETURN(parts.emplace_back(), channel_.Receive(child));
  }
  const auto joined = [&]() -> absl::StatusOr<std::string> {
    Strings taken = std::move(parts);
    return taken.size() == 1 ? std::move(taken[0]) : join(taken);
  };
  if (rank() != 0) {
    SK_ASSIGN_OR_RETURN(std::string of_subtree, joined());
    SK_RETURN_IF_ERROR(channel_.SendUp(std::move(of_subtree)));
    return channel_.Receive(tree().parent());
  }
  absl::StatusOr<std::string> answer;
  SK_RETURN_IF_ERROR(Work([&]() -> absl::Status {
    SK_ASSIGN_OR_RETURN(std::string of_job, joined());
    answer = conclude(of_job);
    return absl::OkStatus();
  }));
  // An error from `conclude` is about the whole job, so its message gets no "rank 0: " prefix.
  if (!answer.ok()) return channel_.Fail(answer.status());
  return answer;
}

absl::Status Operation::OnRank0(Step step) {
  const auto run = [&]() -> absl::StatusOr<std::string> {
    SK_RETURN_IF_ERROR(step());
    return "";
  };
  return Announce<std::string>(run).status();
}

absl::StatusOr<std::vector<std::string>> Operation::Collect(const Strings& items) {
  return Round<Strings>(items, [](const std::vector<Strings>& lists) {
    Strings all;
    for (const Strings& list : lists) all.insert(all.end(), list.begin(), list.end());
    return all;
  });
}

absl::StatusOr<Numbers> Operation::Greatest(const Numbers& numbers) {
  const auto merge = [](const std::vector<Numbers>& lists) {
    Numbers greatest;
    for (const Numbers& theirs : lists) {
      greatest.resize(std::max(greatest.size(), theirs.size()), INT64_MIN);
      for (size_t i = 0; i < theirs.size(); ++i) greatest[i] = std::max(greatest[i], theirs[i]);
    }
    return greatest;
  };
  return MergingRound<Numbers>(numbers, merge, [](const Numbers& all) { return all; });
}

absl::StatusOr<int64_t> Operation::CountSenders(const Letters& letters) {
  Tally own;
  for (const auto& [to, payload] : letters) own[to] = 1;
  const auto join = [](Strings& parts) -> absl::StatusOr<std::string> {
    Tally sum;
    for (std::string& part : parts) {
      Tally more;
      SK_RETURN_IF_ERROR(DecodePayload(part, more));
      for (const auto& [to, count] : more) sum[to] += count;
    }
    return EncodePayload(sum);
  };
  SK_ASSIGN_OR_RETURN(std::string answer, Ask(EncodePayload(own), join,
                                              [](std::string& all) { return std::move(all); }));
  Tally counts;
  SK_RETURN_IF_ERROR(DecodePayload(answer, counts));
  Strings shares;
  for (const int child : tree().children()) {
    shares.push_back(EncodePayload(
        Tally(counts.lower_bound(child), counts.lower_bound(tree().Under(child).stop))));
  }
  SK_RETURN_IF_ERROR(channel_.SendDown(std::move(shares)));
  return counts[rank()];
}

absl::StatusOr<Operation::Letters> Operation::Deliver(Letters letters) {
  // The round also keeps these letters apart from those of the last delivery.
  SK_ASSIGN_OR_RETURN(const int64_t count, CountSenders(letters));
  for (auto& [to, payload] : letters)
    SK_RETURN_IF_ERROR(channel_.SendLetter(to, std::move(payload)));
  SK_ASSIGN_OR_RETURN(auto received, channel_.ReceiveLetters(count));
  letters.clear();
  for (auto& [from, payload] : received) letters[from] = std::move(payload);
  return letters;
}

absl::Status Operation::Barrier() { return Greatest({}).status(); }

absl::Status Operation::Agree(std::string call, const NamedValues& terms) {
  return AgreeOnGreatest(std::move(call), terms, 0).status();
}

absl::StatusOr<int64_t> Operation::AgreeOnGreatest(std::string call, const NamedValues& terms,
                                                   int64_t number) {
  proto::Terms own;
  own.add_values(std::move(call));
  for (const auto& [name, value] : terms) own.add_values(value);
  own.set_number(number);
  const auto compare = [&](const Grouped<proto::Terms>& all) -> absl::StatusOr<int64_t> {
    for (int group = 1; group < std::ssize(all.distinct); ++group) {
      const proto::Terms& other = all.distinct[group];
      const auto [ours, theirs] = std::ranges::mismatch(own.values(), other.values());
      if (ours == own.values().end() && theirs == other.values().end()) continue;
      const auto r = std::ranges::find(all.group_of, group) - all.group_of.begin();
      // If the lists of terms differ in length, the ranks are making different calls.
      const bool same_length = own.values_size() == other.values_size();
      const int at = same_length ? static_cast<int>(ours - own.values().begin()) : 0;
      return absl::InvalidArgumentError(absl::StrCat(
          "the ranks disagree on ", at == 0 ? "the call" : terms.at(at - 1).first, ": rank 0 has ",
          Quoted(own.values(at)), " and rank ", r, " has ", Quoted(other.values(at))));
    }
    return std::ranges::max_element(all.distinct, {}, &proto::Terms::number)->number();
  };
  return DistinctRound<int64_t>(own, compare);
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
  // The call's outcome is already settled, so a handler that throws must not change it.
  const auto handle = [&] {
    options.on_warning(warning);
    return absl::OkStatus();
  };
  if (!options.on_warning || !Guarded(handle).ok()) {
    std::fputs(absl::StrCat("shardkeep: warning: ", warning, "\n").c_str(), stderr);
  }
}

}  // namespace shardkeep
