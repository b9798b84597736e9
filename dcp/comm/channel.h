// The messages of one collective call, with the heartbeats and deadlines that detect a lost rank.
// Each Operation owns a Channel, and builds its rounds on it.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/options.h"
#include "shardkeep/planner/box.h"

namespace shardkeep {

// One rank's end of a call's messages. Rank 0's peers are all other ranks; every other rank's only
// peer is rank 0. A rank reports its failure to rank 0, which announces the first failure that it
// hears of as the verdict: the error that the call returns on every rank.
//
// Use a Channel only on the thread that made the collective call.
class Channel {
 public:
  using Clock = std::chrono::steady_clock;

  // Begins the next call on `comm`, and takes in any of its messages that arrived early.
  Channel(Communicator& comm, const Timeouts& timeouts);

  // Takes in the messages that have arrived, sends a heartbeat if one is due, and checks the
  // deadlines. Does not wait. Returns the verdict, or OK while there is none.
  absl::Status Pump();

  // Sends `payload` to every peer.
  absl::Status Send(std::string payload);
  // Waits for the next payload of every peer, and returns the payloads indexed by rank. On rank 0,
  // element 0 is empty.
  absl::StatusOr<std::vector<std::string>> Receive();

  // Sends a letter: a payload for any one rank, which need not be a peer and may be this rank.
  absl::Status SendLetter(int to, std::string payload);
  // Waits until `count` letters have arrived, and returns all that have.
  absl::StatusOr<std::vector<Communicator::Message>> ReceiveLetters(size_t count);

  // Records that this rank has got work done. Heartbeats pass the news on to every rank.
  void NoteProgress();
  // Returns a lower bound on the time since any rank last got work done. May be negative.
  std::chrono::milliseconds Standstill() const;

  // Tells the peers to expect no heartbeat until the next Pump.
  absl::Status GoAway();

  // Waits until the messages that were sent will arrive without more help from this rank, or until
  // a deadline passes.
  void Flush();

  // Reports a failure, and returns the verdict, which may be another rank's failure.
  absl::Status Fail(const absl::Status& failure);

 private:
  struct Peer {
    // When the peer's last message arrived or, before the first, when the call began.
    Clock::time_point heard;
    // Whether heartbeats are due from the peer: it has joined the call, and is not away.
    bool present = false;
    // The peer's payloads that Receive has not returned yet.
    std::deque<std::string> payloads;
  };

  bool is_root() const { return comm_.rank() == 0; }
  Range peer_ranks() const { return is_root() ? Range{1, comm_.size()} : Range{0, 1}; }

  // Sends an envelope to every peer. `kind` is a proto::Envelope::Kind.
  absl::Status Post(int kind, std::string payload, const absl::Status& failure = {});
  // Handles one incoming message. Drops a message of an earlier call, and keeps one of a later call
  // in the session.
  absl::Status Accept(Communicator::Message message);
  // Does the work of Pump, but returns this rank's own error without making it the verdict.
  absl::Status PollOnce();
  absl::Status CheckDeadlines(Clock::time_point now);
  // Sets the verdict, unless there is one already.
  void Conclude(const absl::Status& verdict, bool tell_peers);

  Communicator& comm_;
  Timeouts timeouts_;
  // The number of this call on the communicator, which every envelope carries.
  uint64_t number_;
  // The peers, indexed by rank. Rank 0 does not use element 0.
  std::vector<Peer> peers_;
  // Whether the peers expect heartbeats from this rank.
  bool present_ = false;
  bool heard_any_ = false;
  Clock::time_point last_post_;
  Clock::time_point last_check_;
  // The end of the grace period after Communicator::Insist, by which the ranks that have joined the
  // call will have answered.
  Clock::time_point roll_call_end_;
  Clock::time_point last_progress_ = Clock::now();
  // Whether there is progress that the peers have yet to hear of.
  bool progressed_ = false;
  std::vector<Communicator::Message> letters_;
  absl::Status verdict_;
};

// Returns whether a round's payload of `size` bytes travels compressed in a job of `ranks` ranks.
bool IsCompressed(int64_t size, int ranks);

// Returns a duration as text, such as "90 s" or "0.25 s".
std::string Seconds(std::chrono::milliseconds duration);

}  // namespace shardkeep
