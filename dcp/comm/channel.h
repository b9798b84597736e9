// One call's messages between the ranks, with heartbeats and deadlines.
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

// Rank 0's peers are all other ranks; every other rank's only peer is rank 0. A rank reports its
// failure to rank 0, which announces the first that it hears of as the verdict of the job.
class Channel {
 public:
  using Clock = std::chrono::steady_clock;

  Channel(Communicator& comm, const Timeouts& timeouts);

  // Takes in messages, sends heartbeats, and checks deadlines. Returns the verdict, if there is
  // one.
  absl::Status Pump();

  // To every peer.
  absl::Status Send(std::string payload);
  // The next payload of every peer, by rank. Waits for them.
  absl::StatusOr<std::vector<std::string>> Receive();

  // Letters go straight from one rank to another.
  absl::Status SendLetter(int to, std::string payload);
  // Waits for so many.
  absl::StatusOr<std::vector<Communicator::Message>> ReceiveLetters(size_t count);

  // Heartbeats tell every rank whether any is getting work done.
  void NoteProgress();
  // How long it is, at least, since one was.
  std::chrono::milliseconds Standstill() const;

  // Tells the peers to expect no heartbeat until the next Pump.
  absl::Status GoAway();

  // Waits until what was sent needs nothing more from this rank, or for a deadline.
  void Flush();

  // Reports a failure, and returns the verdict, which may be another rank's failure.
  absl::Status Fail(const absl::Status& failure);

 private:
  struct Peer {
    Clock::time_point heard;
    // Whether heartbeats are due from it.
    bool present = false;
    std::deque<std::string> payloads;
  };

  bool is_root() const { return comm_.rank() == 0; }
  Range peer_ranks() const { return is_root() ? Range{1, comm_.size()} : Range{0, 1}; }

  absl::Status Post(int kind, std::string payload, const absl::Status& failure = {});
  absl::Status Accept(Communicator::Message message);
  absl::Status Exchange();
  absl::Status CheckDeadlines(Clock::time_point now);
  void Conclude(const absl::Status& verdict, bool tell_peers);

  Communicator& comm_;
  Timeouts timeouts_;
  uint64_t number_;
  // By rank.
  std::vector<Peer> peers_;
  // Whether the peers expect heartbeats from this rank.
  bool present_ = false;
  bool heard_any_ = false;
  Clock::time_point last_post_;
  Clock::time_point last_check_;
  // When the ranks that are present will have answered, after Communicator::Insist.
  Clock::time_point roll_call_end_;
  Clock::time_point last_progress_ = Clock::now();
  // Whether the peers have yet to hear of it.
  bool progressed_ = false;
  std::vector<Communicator::Message> letters_;
  absl::Status verdict_;
};

// Returns an error that names both releases, unless `release`, which rank `peer` has sent to rank
// `own_rank`, is this build's. Releases before the check send an empty one.
absl::Status CheckRelease(int own_rank, int peer, const std::string& release);

// Whether a round's payload of this size travels compressed.
bool IsCompressed(int64_t size, int ranks);

// "90 s", "0.25 s".
std::string Seconds(std::chrono::milliseconds duration);

}  // namespace shardkeep
