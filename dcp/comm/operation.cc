#include "shardkeep/dcp/comm/operation.h"

#include <algorithm>
#include <cstdio>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/interner.h"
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

absl::StatusOr<std::string> Operation::RoundOfBytes(
    std::string own, absl::FunctionRef<absl::StatusOr<std::string>(Strings&)> decide) {
  if (rank() != 0) {
    SK_RETURN_IF_ERROR(channel_.Send(std::move(own)));
    SK_ASSIGN_OR_RETURN(Strings answer, channel_.Receive());
    return std::move(answer[0]);
  }
  SK_ASSIGN_OR_RETURN(Strings payloads, channel_.Receive());
  payloads[0] = std::move(own);
  absl::StatusOr<std::string> answer;
  SK_RETURN_IF_ERROR(Work([&] {
    answer = decide(payloads);
    return absl::OkStatus();
  }));
  // An error from `decide` is about the whole job, so its message gets no "rank 0: " prefix.
  if (!answer.ok()) return channel_.Fail(answer.status());
  SK_RETURN_IF_ERROR(channel_.Send(*answer));
  return answer;
}

absl::StatusOr<Numbers> Operation::ChooseSenders(std::string& own, std::vector<int>& group_of) {
  proto::Digest digest;
  digest.set_checksum(Checksum(own));
  digest.set_size(own.size());
  const auto choose = [&](const Strings& digests) {
    Interner<std::string> groups;
    Numbers senders;
    for (int r = 0; r < size(); ++r) {
      const auto [group, added] = groups.Add(digests[r]);
      group_of.push_back(group);
      if (added) senders.push_back(r);
    }
    return senders;
  };
  SK_ASSIGN_OR_RETURN(Numbers senders, Round<Numbers>(EncodePayload(digest), choose));
  if (!std::ranges::binary_search(senders, rank())) own.clear();
  return senders;
}

absl::Status Operation::OnRank0(Step step) {
  return Report(std::string(), [&](const Strings& /*nothing*/) { return step(); });
}

absl::StatusOr<std::vector<std::string>> Operation::Collect(const Strings& items) {
  return Round<Strings>(items, [](const std::vector<Strings>& lists) {
    Strings all;
    for (const Strings& list : lists) all.insert(all.end(), list.begin(), list.end());
    return all;
  });
}

absl::StatusOr<Numbers> Operation::Greatest(const Numbers& numbers) {
  return Round<Numbers>(numbers, [](const std::vector<Numbers>& lists) {
    Numbers greatest;
    for (const Numbers& theirs : lists) {
      greatest.resize(std::max(greatest.size(), theirs.size()), INT64_MIN);
      for (size_t i = 0; i < theirs.size(); ++i) greatest[i] = std::max(greatest[i], theirs[i]);
    }
    return greatest;
  });
}

absl::StatusOr<Operation::Letters> Operation::Deliver(Letters letters) {
  Numbers addressees;
  for (const auto& [to, payload] : letters) addressees.push_back(to);
  const auto count = [&](const std::vector<Numbers>& lists) {
    Numbers counts(size(), 0);
    for (const Numbers& ranks : lists) {
      for (const int64_t to : ranks) ++counts.at(to);
    }
    return counts;
  };
  // The round also keeps these letters apart from those of the last delivery.
  SK_ASSIGN_OR_RETURN(const Numbers counts, Round<Numbers>(addressees, count));
  for (auto& [to, payload] : letters)
    SK_RETURN_IF_ERROR(channel_.SendLetter(to, std::move(payload)));
  SK_ASSIGN_OR_RETURN(auto received, channel_.ReceiveLetters(counts.at(rank())));
  letters.clear();
  for (auto& [from, payload] : received) letters[from] = std::move(payload);
  return letters;
}

absl::Status Operation::Barrier() { return Collect({}).status(); }

absl::Status Operation::Agree(std::string call, const NamedValues& terms) {
  return AgreeOnGreatest(std::move(call), terms, 0).status();
}

absl::StatusOr<int64_t> Operation::AgreeOnGreatest(std::string call, const NamedValues& terms,
                                                   int64_t number) {
  proto::Terms own;
  own.add_values(std::move(call));
  for (const auto& [name, value] : terms) own.add_values(value);
  own.set_number(number);
  return Round<int64_t>(own, [&](const std::vector<proto::Terms>& all) -> absl::StatusOr<int64_t> {
    for (int r = 1; r < size(); ++r) {
      const auto [ours, theirs] = std::ranges::mismatch(own.values(), all[r].values());
      if (ours == own.values().end() && theirs == all[r].values().end()) continue;
      // If the lists of terms differ in length, the ranks are making different calls.
      const bool same_length = own.values_size() == all[r].values_size();
      const int at = same_length ? static_cast<int>(ours - own.values().begin()) : 0;
      return absl::InvalidArgumentError(absl::StrCat(
          "the ranks disagree on ", at == 0 ? "the call" : terms.at(at - 1).first, ": rank 0 has ",
          Quoted(own.values(at)), " and rank ", r, " has ", Quoted(all[r].values(at))));
    }
    return std::ranges::max_element(all, {}, &proto::Terms::number)->number();
  });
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
