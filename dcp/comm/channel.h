// The messages of one collective call, with the heartbeats and deadlines that detect a lost rank.
// Each Operation owns a Channel, and builds its rounds on it.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/rank_tree.h"
#include "shardkeep/dcp/options.h"

namespace shardkeep {

namespace proto {
class Envelope;
}

// One rank's end of a call's messages. A rank's peers are its neighbours in the RankTree, and it
// watches their heartbeats. A failure is passed up the tree to rank 0, which sends the first one
// that it hears of back down as the verdict: the error that the call returns on every rank.
//
// Use a Channel only on the thread that made the collective call.
class Channel {
 public:
  using Clock = std::chrono::steady_clock;

  // Begins the next call on `comm`, and takes in any of its messages that arrived early.
  Channel(Communicator& comm, const Timeouts& timeouts);

  const RankTree& tree() const { return tree_; }

  // Takes in the messages that have arrived, sends a heartbeat if one is due, and checks the
  // deadlines. Does not wait. Returns the verdict, or OK while there is none.
  absl::Status Pump();

  // Sends `payload` to the parent.
  absl::Status SendUp(std::string payload);
  // Waits for the next payload of `peer`, and returns it.
  absl::StatusOr<std::string> Receive(int peer);
  // Sends one payload to all children, or one to each child. A rank calls one of these two for each
  // payload that it has received from its parent. The children get such a payload even if the
  // verdict has arrived behind it, so that all ranks agree on which rounds came before the verdict.
  absl::Status SendDown(std::string payload);
  absl::Status SendDown(std::vector<std::string> payloads);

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
    Clock::time_point heard = Clock::now();
    // Whether the peer has sent anything in this call.
    bool joined = false;
    // Whether heartbeats are due from the peer: it has joined the call, and is not away.
    bool present = false;
    // The peer's payloads that Receive has not returned yet.
    std::deque<std::string> payloads;
  };

  bool is_root() const { return comm_.rank() == 0; }

  // Sends `envelope` to each of `peers`.
  absl::Status Post(proto::Envelope envelope, std::span<const int> peers);
  absl::Status PostUp(proto::Envelope envelope);
  // Tells all peers whether this rank is present, and passes on any news of progress.
  absl::Status Beat(bool present);
  // Handles one incoming message. Drops a message of an earlier call, and keeps one of a later call
  // in the session.
  absl::Status Accept(Communicator::Message message);
  // Does the work of Pump, but returns this rank's own error without making it the verdict.
  absl::Status PollOnce();
  absl::Status CheckDeadlines(Clock::time_point now);
  // Sleeps until a message may have come, or a heartbeat or a check of the deadlines is due.
  void Wait();
  // Passes a failure of this rank's subtree towards rank 0.
  absl::Status Report(const absl::Status& failure);
  // Sets the verdict, unless there is one already, and tells the children and perhaps the parent.
  void Conclude(const absl::Status& verdict, bool tell_parent);
  // Sends the verdict to the children, once, if there is one.
  void PassVerdictDown();

  Communicator& comm_;
  Timeouts timeouts_;
  RankTree tree_;
  // The number of this call on the communicator, which every envelope carries.
  uint64_t number_;
  std::map<int, Peer> peers_;
  // Whether the peers expect heartbeats from this rank.
  bool present_ = false;
  Clock::time_point last_beat_;
  Clock::time_point last_check_;
  // The end of the grace period after Communicator::Insist, by which the ranks that have joined the
  // call will have answered.
  Clock::time_point roll_call_end_;
  Clock::time_point last_progress_ = Clock::now();
  // Whether there is progress that the parent, and that the children, have yet to hear of.
  bool news_for_parent_ = false;
  bool news_for_children_ = false;
  std::vector<Communicator::Message> letters_;
  // Whether the parent has been sent a failure, and whether the children have been.
  bool reported_ = false;
  bool announced_ = false;
  // How many payloads have come from the parent without SendDown having been called for them.
  int owed_ = 0;
  absl::Status verdict_;
};

// Returns whether a round's payload of `size` bytes travels compressed in a job of `ranks` ranks.
bool IsCompressed(int64_t size, int ranks);

// Returns a duration as text, such as "90 s" or "0.25 s".
std::string Seconds(std::chrono::milliseconds duration);

}  // namespace shardkeep
