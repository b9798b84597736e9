#include "shardkeep/dcp/comm/channel.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/interrupt.h"
#include "shardkeep/dcp/comm/payload.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/proto/control.pb.h"
#include "shardkeep/storage/foreign/compression.h"

namespace shardkeep {
namespace {

using proto::Envelope;
using std::chrono::milliseconds;

// The shortest interval between checks of the deadlines.
constexpr milliseconds kTick(10);
// The longest sleep between two polls.
constexpr milliseconds kLongestWait(200);
// The longest time between heartbeats. Short enough for a peer whose deadline is far shorter than
// this rank's.
constexpr milliseconds kLongestHeartbeat(1000);
// How long Flush waits when the receiver may not be listening. A failure's message is small enough
// to leave at once, unless its receiver is dead.
constexpr milliseconds kLastFlush(500);
// How long the ranks that have joined get to answer after Communicator::Insist.
constexpr milliseconds kRollCall(1000);
// The smallest payload that is compressed. Compression pays because each answer goes to dozens
// of children, and the large payloads are repetitive lists.
constexpr int64_t kLeastCompressed = 4 << 10;
// The smallest job that compresses. With fewer ranks, compressing takes longer than it saves.
constexpr int kLeastCompressingRanks = 16;

// Returns the time from `then` to `now`. The unit is milliseconds, so that comparing the result
// with a deadline of milliseconds::max() does not overflow.
milliseconds Between(Channel::Clock::time_point then, Channel::Clock::time_point now) {
  return std::chrono::duration_cast<milliseconds>(now - then);
}

Envelope NewEnvelope(Envelope::Kind kind, uint64_t operation, std::string payload) {
  Envelope envelope;
  envelope.set_kind(kind);
  envelope.set_operation(operation);
  envelope.set_payload(std::move(payload));
  envelope.set_release(SHARDKEEP_RELEASE);
  return envelope;
}

Envelope FailureEnvelope(uint64_t operation, const absl::Status& failure) {
  Envelope envelope = NewEnvelope(Envelope::FAILURE, operation, std::string(failure.message()));
  envelope.set_status_code(failure.raw_code());
  for (const std::string& tag : TagsOf(failure)) envelope.add_tags(tag);
  return envelope;
}

absl::Status FailureIn(const Envelope& envelope) {
  absl::Status failure(static_cast<absl::StatusCode>(envelope.status_code()), envelope.payload());
  for (const std::string& tag : envelope.tags()) failure = Tagged(std::move(failure), tag);
  return failure;
}

// Checks the `release` that rank `peer` has sent to rank `own_rank`. Returns an error that names
// both releases unless it is this build's. An empty `release` stands for one too old to send any.
absl::Status CheckRelease(int own_rank, int peer, const std::string& release) {
  if (release == SHARDKEEP_RELEASE) return absl::OkStatus();
  std::string own = absl::StrCat("rank ", own_rank, " has ", SHARDKEEP_RELEASE);
  std::string other =
      absl::StrCat("rank ", peer, " has ", release.empty() ? "an older one" : Printable(release));
  if (peer < own_rank) own.swap(other);
  return absl::InvalidArgumentError(
      absl::StrCat("the ranks run different releases of Shardkeep: ", own, " and ", other,
                   ". Install the same one on every node"));
}

}  // namespace

std::string Seconds(milliseconds duration) {
  return absl::StrCat(std::chrono::duration<double>(duration).count(), " s");
}

bool IsCompressed(int64_t size, int ranks) {
  return size >= kLeastCompressed && ranks >= kLeastCompressingRanks;
}

Channel::Channel(Communicator& comm, const Timeouts& timeouts)
    : comm_(comm),
      timeouts_(timeouts),
      tree_(comm.rank(), comm.size()),
      number_(++comm.session().operations) {
  for (const int peer : tree_.Neighbours()) peers_[peer];
  for (Communicator::Message& message : std::exchange(comm.session().early, {})) {
    if (const absl::Status status = Accept(std::move(message)); !status.ok())
      Conclude(status, true);
  }
}

absl::Status Channel::Post(Envelope envelope, std::span<const int> peers) {
  if (peers.empty()) return absl::OkStatus();
  if (envelope.kind() == Envelope::DATA &&
      IsCompressed(std::ssize(envelope.payload()), comm_.size())) {
    SK_ASSIGN_OR_RETURN(*envelope.mutable_payload(), Compress(envelope.payload()));
    envelope.set_compressed(true);
  }
  const auto bytes = std::make_shared<const std::string>(envelope.SerializeAsString());
  absl::Status status;
  for (const int to : peers) status.Update(comm_.Send(to, bytes));
  return status;
}

absl::Status Channel::PostUp(Envelope envelope) {
  const int parent = tree_.parent();
  return Post(std::move(envelope), {&parent, is_root() ? 0U : 1U});
}

absl::Status Channel::Beat(bool present) {
  present_ = present;
  last_beat_ = Clock::now();
  Envelope envelope = NewEnvelope(present ? Envelope::HEARTBEAT : Envelope::AWAY, number_, "");
  envelope.set_progressed(std::exchange(news_for_parent_, false));
  absl::Status status = PostUp(envelope);
  envelope.set_progressed(std::exchange(news_for_children_, false));
  status.Update(Post(std::move(envelope), tree_.children()));
  return status;
}

absl::Status Channel::Accept(Communicator::Message message) {
  Envelope envelope;
  SK_RETURN_IF_ERROR(DecodePayload(message.bytes, envelope));
  SK_RETURN_IF_ERROR(CheckRelease(comm_.rank(), message.from, envelope.release()));
  if (envelope.operation() != number_) {
    if (envelope.operation() > number_) comm_.session().early.push_back(std::move(message));
    return absl::OkStatus();
  }
  if (envelope.kind() == Envelope::LETTER) {
    letters_.push_back({message.from, std::move(*envelope.mutable_payload())});
    return absl::OkStatus();
  }
  const bool from_parent = message.from == tree_.parent();
  if (envelope.progressed()) {
    last_progress_ = Clock::now();
    news_for_children_ = true;
    news_for_parent_ |= !from_parent;
  }
  Peer& peer = peers_.at(message.from);
  peer.heard = Clock::now();
  peer.joined = true;
  peer.present = envelope.kind() != Envelope::AWAY;
  if (envelope.compressed()) {
    const auto frame = FileOf(std::move(*envelope.mutable_payload()));
    SK_ASSIGN_OR_RETURN(*envelope.mutable_payload(),
                        Unpack(*frame, {{0, frame->size()}, Compression::kZstd}, kLargestUnpacked));
  }
  if (envelope.kind() == Envelope::DATA) {
    peer.payloads.push_back(std::move(*envelope.mutable_payload()));
    owed_ += from_parent ? 1 : 0;
  } else if (envelope.kind() == Envelope::FAILURE) {
    if (!from_parent) return Report(FailureIn(envelope));
    Conclude(FailureIn(envelope), false);
  }
  return absl::OkStatus();
}

absl::Status Channel::CheckDeadlines(Clock::time_point now) {
  std::vector<int> silent;
  std::vector<int> absent;
  for (const auto& [rank, peer] : peers_) {
    if (Between(peer.heard, now) > (peer.present ? timeouts_.silent : timeouts_.absent)) {
      (peer.present ? silent : absent).push_back(rank);
    }
  }
  if (!silent.empty()) {
    return absl::DeadlineExceededError(absl::StrCat("no heartbeat from ", RankList(silent), " for ",
                                                    Seconds(timeouts_.silent),
                                                    ": dead, frozen or cut off"));
  }
  if (absent.empty()) return absl::OkStatus();
  if (comm_.Insist()) roll_call_end_ = now + kRollCall * tree_.Height();
  if (now < roll_call_end_) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrCat("no word from ", RankList(absent), " within ", Seconds(timeouts_.absent),
                   ". Every rank must make the same calls, in the same order"));
}

void Channel::NoteProgress() {
  last_progress_ = Clock::now();
  news_for_parent_ = news_for_children_ = true;
}

// News of progress takes a heartbeat for each link up to rank 0, and for each link down again. One
// more heartbeat is subtracted for slack.
milliseconds Channel::Standstill() const {
  return Between(last_progress_, Clock::now()) - (2 * tree_.Height() + 1) * kLongestHeartbeat;
}

absl::Status Channel::PollOnce() {
  // The time is read before polling, so that a pause of this process is not blamed on a peer.
  const Clock::time_point now = Clock::now();
  while (true) {
    SK_ASSIGN_OR_RETURN(std::optional<Communicator::Message> message, comm_.Poll());
    if (!message) break;
    SK_RETURN_IF_ERROR(Accept(*std::move(message)));
  }
  if (!verdict_.ok()) return absl::OkStatus();
  if (const absl::Status go_on = InterruptScope::Check(); !go_on.ok()) {
    return Within(absl::StrCat("rank ", comm_.rank()), go_on);
  }
  if (!present_ || Between(last_beat_, now) >= std::min(timeouts_.silent / 8, kLongestHeartbeat)) {
    SK_RETURN_IF_ERROR(Beat(true));
  }
  if (now - last_check_ < kTick) return absl::OkStatus();
  last_check_ = now;
  return CheckDeadlines(now);
}

absl::Status Channel::Pump() {
  if (!verdict_.ok()) return verdict_;
  if (const absl::Status status = PollOnce(); !status.ok()) Conclude(status, true);
  return verdict_;
}

void Channel::Wait() {
  const milliseconds longest =
      InterruptScope::IsActive() ? InterruptScope::kInterval : kLongestWait;
  comm_.Wait(std::clamp(std::min(timeouts_.silent, timeouts_.absent) / 16, kTick, longest));
}

absl::Status Channel::Report(const absl::Status& failure) {
  if (is_root()) Conclude(failure, false);
  if (!verdict_.ok() || std::exchange(reported_, true)) return absl::OkStatus();
  return PostUp(FailureEnvelope(number_, failure));
}

// Peers that cannot be told meet their own deadlines.
void Channel::Conclude(const absl::Status& verdict, bool tell_parent) {
  if (!verdict_.ok()) return;
  if (tell_parent && !is_root()) Report(verdict).IgnoreError();
  verdict_ = verdict;
  if (owed_ == 0) PassVerdictDown();
}

void Channel::PassVerdictDown() {
  if (verdict_.ok() || std::exchange(announced_, true)) return;
  Post(FailureEnvelope(number_, verdict_), tree_.children()).IgnoreError();
}

absl::Status Channel::SendUp(std::string payload) {
  SK_RETURN_IF_ERROR(verdict_);
  return PostUp(NewEnvelope(Envelope::DATA, number_, std::move(payload)));
}

absl::StatusOr<std::string> Channel::Receive(int peer) {
  std::deque<std::string>& queue = peers_.at(peer).payloads;
  while (queue.empty()) {
    const absl::Status status = Pump();
    // An answer that came before the job's error still counts: the round is then over on every
    // rank.
    if (!queue.empty()) break;
    SK_RETURN_IF_ERROR(status);
    Wait();
  }
  std::string payload = std::move(queue.front());
  queue.pop_front();
  return payload;
}

absl::Status Channel::SendDown(std::string payload) {
  if (announced_) return verdict_;
  if (!is_root()) --owed_;
  absl::Status status =
      Post(NewEnvelope(Envelope::DATA, number_, std::move(payload)), tree_.children());
  PassVerdictDown();
  return status;
}

absl::Status Channel::SendDown(std::vector<std::string> payloads) {
  if (announced_) return verdict_;
  if (!is_root()) --owed_;
  absl::Status status;
  for (size_t i = 0; i < payloads.size(); ++i) {
    status.Update(Post(NewEnvelope(Envelope::DATA, number_, std::move(payloads[i])),
                       {&tree_.children()[i], 1}));
  }
  PassVerdictDown();
  return status;
}

absl::Status Channel::SendLetter(int to, std::string payload) {
  SK_RETURN_IF_ERROR(verdict_);
  if (to == comm_.rank()) {
    letters_.push_back({to, std::move(payload)});
    return absl::OkStatus();
  }
  return Post(NewEnvelope(Envelope::LETTER, number_, std::move(payload)), {&to, 1});
}

absl::StatusOr<std::vector<Communicator::Message>> Channel::ReceiveLetters(size_t count) {
  while (letters_.size() < count) {
    SK_RETURN_IF_ERROR(Pump());
    if (letters_.size() < count) Wait();
  }
  return std::exchange(letters_, {});
}

absl::Status Channel::GoAway() {
  SK_RETURN_IF_ERROR(verdict_);
  SK_RETURN_IF_ERROR(Beat(false));
  Flush();
  return verdict_;
}

void Channel::Flush() {
  PassVerdictDown();
  // A communicator may need a peer to join before it can send, so a rank waits for late children in
  // order to deliver the verdict. The wait is short if nobody may be listening: after a missed
  // deadline, and on other ranks than 0 after any verdict, since the parent then takes in nothing
  // more.
  const auto limit = [&] {
    if (absl::IsDeadlineExceeded(verdict_)) return kLastFlush;
    const auto is_late = [&](int peer) { return !peers_.at(peer).joined; };
    if (std::ranges::any_of(verdict_.ok() ? tree_.Neighbours() : tree_.children(), is_late)) {
      return timeouts_.absent;
    }
    return is_root() || verdict_.ok() ? timeouts_.silent : kLastFlush;
  };
  Clock::time_point start = Clock::now();
  for (milliseconds most = limit(); !comm_.AllSent() && Between(start, Clock::now()) < most;) {
    if (!InterruptScope::Check().ok() && Between(start, Clock::now()) > kLastFlush) return;
    auto message = comm_.Poll();
    if (!message.ok()) return;
    if (message->has_value()) {
      // A refused message, such as one of another release, must not keep the verdict from others.
      Accept(**std::move(message)).IgnoreError();
    } else if (!comm_.AllSent()) {
      comm_.Wait(kTick);
    }
    if (const milliseconds now = limit(); std::exchange(most, now) != now) start = Clock::now();
  }
}

absl::Status Channel::Fail(const absl::Status& failure) {
  absl::Status status = Report(failure);
  while (status.ok() && verdict_.ok()) {
    Wait();
    status = PollOnce();
  }
  Conclude(failure, false);
  PassVerdictDown();
  return verdict_;
}

}  // namespace shardkeep
