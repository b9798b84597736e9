// What one rank sends, receives and copies in an exchange, and in which order. Exchange makes the
// Schedule, and runs it with a ReadAhead and a TransportDriver.
//
// Each rank (a taker) sends its requests to the ranks that serve them. Each serving rank cuts what
// was ordered into rounds, with at most one buffer for each taker in a round, and tells the takers.
// These rounds are rounds of transfers, and not those of an Operation.
//
// A round is divided into steps, so that no rank sends or receives more than a buffer in one step.
// Steps have numbers that are the same on every rank, and ranks take them in order. The lowest
// unfinished step of the job is then the next on every rank that has a part in it, so there is no
// deadlock.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/exchange/supply.h"
#include "shardkeep/dcp/transport.h"

namespace shardkeep {

// A run of elements that goes from a serving rank to one request of a taker.
struct Item {
  // Which elements the item holds. On the receiving rank, only `portion.elements` is set.
  Portion portion;
  // The position of the item's request in the taker's list of requests.
  int request = 0;
  int64_t bytes = 0;
};

// One send, receive or broadcast. It holds one large item, or several small ones packed together.
struct Message {
  Transfer::Kind kind = Transfer::Kind::kReceive;
  // The rank to send to or receive from. For a broadcast, the root.
  int peer = 0;
  // Whether this rank is the sender, or the root of the broadcast.
  bool outgoing = false;
  int64_t bytes = 0;
  std::vector<Item> items;
};

// This rank's part in one step of the job. A step has either `messages` or `own` items, which the
// rank copies to itself.
struct Step {
  int64_t number = 0;
  // The batch of this rank's supply that the step takes its data from, or -1 if it only receives.
  int batch = -1;
  std::vector<Message> messages;
  std::vector<Item> own;
};

struct Schedule {
  // Collective. Returns this rank's schedule. Also calls WantBytes on each request for a plain
  // value, whose size only the serving rank knows.
  static absl::StatusOr<Schedule> Make(Operation& operation, Supply& supply,
                                       std::span<ReadRequest> requests);

  // The orders that this rank serves, and the number of batches that its supply divided them into.
  std::vector<Order> orders;
  int batches = 0;
  // The steps in which this rank has a part, by increasing number.
  std::vector<Step> steps;
};

// The steps by which a rank makes its Schedule. Between them, Schedule::Make passes the letters
// between the ranks.
class Scheduler {
 public:
  // Serialized messages, by the rank that they are for or from.
  using Letters = std::map<int, std::string>;

  // `requests` must outlive the scheduler.
  Scheduler(int rank, int ranks, std::span<ReadRequest> requests);
  ~Scheduler();

  // Returns this rank's orders to the ranks that serve it.
  Letters Orders(const Routes& routes) const;
  // Takes the `orders` to this rank, and returns a manifest for each taker.
  absl::StatusOr<Letters> Serve(Supply& supply, Letters orders);
  // Returns for each round the bytes of the largest parcel that this rank sends.
  const std::vector<int64_t>& largest() const;
  // Takes the `manifests` for this rank, and the greatest of the ranks' largest().
  absl::StatusOr<Schedule> Finish(Letters manifests, const std::vector<int64_t>& largest);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace shardkeep
