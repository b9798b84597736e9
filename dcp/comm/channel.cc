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

// The longest sleep between two polls, and the interval between checks of the deadlines.
constexpr milliseconds kTick(10);
// The longest time between heartbeats. Short enough for a peer whose deadline is far shorter than
// this rank's.
constexpr milliseconds kLongestHeartbeat(1000);
// How long Flush waits when the receiver may not be listening. A failure's message is small enough
// to leave at once, unless its receiver is dead.
constexpr milliseconds kLastFlush(500);
// How long the ranks that have joined get to answer after Communicator::Insist.
constexpr milliseconds kRollCall(1000);
// The smallest payload that is compressed. Compression pays because rank 0 sends each answer to
// every rank, and the large answers are repetitive lists.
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
      number_(++comm.session().operations),
      peers_(peer_ranks().stop, Peer{.heard = Clock::now()}) {
  for (Communicator::Message& message : std::exchange(comm.session().early, {})) {
    if (const absl::Status status = Accept(std::move(message)); !status.ok())
      Conclude(status, true);
  }
}

absl::Status Channel::Post(int kind, std::string payload, const absl::Status& failure) {
  Envelope envelope = NewEnvelope(static_cast<Envelope::Kind>(kind), number_, std::move(payload));
  if (kind == Envelope::DATA && IsCompressed(std::ssize(envelope.payload()), comm_.size())) {
    SK_ASSIGN_OR_RETURN(*envelope.mutable_payload(), Compress(envelope.payload()));
    envelope.set_compressed(true);
  }
  envelope.set_status_code(failure.raw_code());
  for (const std::string& tag : TagsOf(failure)) envelope.add_tags(tag);
  envelope.set_progressed(std::exchange(progressed_, false));
  present_ = kind != Envelope::AWAY;
  last_post_ = Clock::now();
  if (peer_ranks().size() == 0) return absl::OkStatus();
  const auto bytes = std::make_shared<const std::string>(envelope.SerializeAsString());
  absl::Status status;
  for (auto to = peer_ranks().start; to < peer_ranks().stop; ++to) {
    status.Update(comm_.Send(static_cast<int>(to), bytes));
  }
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
  if (envelope.progressed()) {
    last_progress_ = Clock::now();
    progressed_ |= is_root();
  }
  Peer& peer = peers_.at(message.from);
  heard_any_ = true;
  peer.heard = Clock::now();
  peer.present = envelope.kind() != Envelope::AWAY;
  if (envelope.compressed()) {
    const auto frame = FileOf(std::move(*envelope.mutable_payload()));
    SK_ASSIGN_OR_RETURN(*envelope.mutable_payload(),
                        Unpack(*frame, {{0, frame->size()}, Compression::kZstd}, kLargestUnpacked));
  }
  if (envelope.kind() == Envelope::DATA) {
    peer.payloads.push_back(std::move(*envelope.mutable_payload()));
  } else if (envelope.kind() == Envelope::FAILURE) {
    absl::Status failure(static_cast<absl::StatusCode>(envelope.status_code()), envelope.payload());
    for (const std::string& tag : envelope.tags()) failure = Tagged(std::move(failure), tag);
    Conclude(failure, is_root());
  }
  return absl::OkStatus();
}

absl::Status Channel::CheckDeadlines(Clock::time_point now) {
  std::vector<int> silent;
  std::vector<int> absent;
  for (auto rank = peer_ranks().start; rank < peer_ranks().stop; ++rank) {
    const Peer& peer = peers_[rank];
    if (Between(peer.heard, now) > (peer.present ? timeouts_.silent : timeouts_.absent)) {
      (peer.present ? silent : absent).push_back(static_cast<int>(rank));
    }
  }
  if (!silent.empty()) {
    return absl::DeadlineExceededError(absl::StrCat("no heartbeat from ", RankList(silent), " for ",
                                                    Seconds(timeouts_.silent),
                                                    ": dead, frozen or cut off"));
  }
  if (absent.empty()) return absl::OkStatus();
  if (comm_.Insist()) roll_call_end_ = now + kRollCall;
  if (now < roll_call_end_) return absl::OkStatus();
  return absl::DeadlineExceededError(
      absl::StrCat("no word from ", RankList(absent), " within ", Seconds(timeouts_.absent),
                   ". Every rank must make the same calls, in the same order"));
}

void Channel::NoteProgress() {
  last_progress_ = Clock::now();
  progressed_ = true;
}

// News of progress takes one heartbeat to reach rank 0, and another to reach the other ranks. A
// third heartbeat is subtracted for slack.
milliseconds Channel::Standstill() const {
  return Between(last_progress_, Clock::now()) - 3 * kLongestHeartbeat;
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
  if (!present_ || Between(last_post_, now) >= std::min(timeouts_.silent / 8, kLongestHeartbeat)) {
    SK_RETURN_IF_ERROR(Post(Envelope::HEARTBEAT, ""));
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

void Channel::Conclude(const absl::Status& verdict, bool tell_peers) {
  if (!verdict_.ok()) return;
  verdict_ = verdict;
  // Peers that cannot be told meet their own deadlines.
  if (tell_peers) Post(Envelope::FAILURE, std::string(verdict.message()), verdict).IgnoreError();
}

absl::Status Channel::Send(std::string payload) {
  SK_RETURN_IF_ERROR(verdict_);
  return Post(Envelope::DATA, std::move(payload));
}

absl::StatusOr<std::vector<std::string>> Channel::Receive() {
  std::vector<std::string> payloads(peers_.size());
  for (auto rank = peer_ranks().start; rank < peer_ranks().stop; ++rank) {
    std::deque<std::string>& queue = peers_[rank].payloads;
    while (queue.empty()) {
      const absl::Status status = Pump();
      // An answer that came before the job's error still counts: the round is then over on every
      // rank.
      if (!queue.empty()) break;
      SK_RETURN_IF_ERROR(status);
      comm_.Wait(kTick);
    }
    payloads[rank] = std::move(queue.front());
    queue.pop_front();
  }
  return payloads;
}

absl::Status Channel::SendLetter(int to, std::string payload) {
  SK_RETURN_IF_ERROR(verdict_);
  if (to == comm_.rank()) {
    letters_.push_back({to, std::move(payload)});
    return absl::OkStatus();
  }
  const Envelope envelope = NewEnvelope(Envelope::LETTER, number_, std::move(payload));
  return comm_.Send(to, std::make_shared<const std::string>(envelope.SerializeAsString()));
}

absl::StatusOr<std::vector<Communicator::Message>> Channel::ReceiveLetters(size_t count) {
  while (letters_.size() < count) {
    SK_RETURN_IF_ERROR(Pump());
    if (letters_.size() < count) comm_.Wait(kTick);
  }
  return std::exchange(letters_, {});
}

absl::Status Channel::GoAway() {
  SK_RETURN_IF_ERROR(verdict_);
  if (!present_) return absl::OkStatus();
  SK_RETURN_IF_ERROR(Post(Envelope::AWAY, ""));
  Flush();
  return verdict_;
}

void Channel::Flush() {
  // A communicator may need every rank to join before it can send, so rank 0 waits for late ranks
  // in order to deliver its verdict, the error that all ranks return. The wait is short if nobody
  // may be listening: after a missed deadline, and on other ranks after any verdict, since rank 0
  // then takes in nothing more.
  const bool unheeded = absl::IsDeadlineExceeded(verdict_) || (!is_root() && !verdict_.ok());
  const milliseconds limit = unheeded     ? kLastFlush
                             : heard_any_ ? timeouts_.silent
                                          : timeouts_.absent;
  const Clock::time_point start = Clock::now();
  while (!comm_.AllSent() && Between(start, Clock::now()) < limit) {
    if (!InterruptScope::Check().ok() && Between(start, Clock::now()) > kLastFlush) return;
    auto message = comm_.Poll();
    if (!message.ok()) return;
    if (message->has_value()) {
      // A refused message, such as one of another release, must not keep the verdict from others.
      Accept(**std::move(message)).IgnoreError();
    } else if (!comm_.AllSent()) {
      comm_.Wait(kTick);
    }
  }
}

absl::Status Channel::Fail(const absl::Status& failure) {
  if (is_root()) Conclude(failure, true);
  if (!verdict_.ok()) return verdict_;
  absl::Status status = Post(Envelope::FAILURE, std::string(failure.message()), failure);
  while (status.ok() && verdict_.ok()) {
    comm_.Wait(kTick);
    status = PollOnce();
  }
  Conclude(failure, false);
  return verdict_;
}

}  // namespace shardkeep
