// What one rank sends, receives and copies in an exchange, and in which order.
//
// Each rank sends its requests to the ranks that serve them. Those cut what was ordered into
// rounds, with at most a buffer for each taker in a round, and tell the takers. A round is divided
// into steps, so that no rank sends or receives more than a buffer in one. Steps have numbers that
// are the same on every rank, and ranks take them in order: the lowest unfinished step of the job
// is then the next on every rank that has a part in it, so there is no deadlock.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/exchange/supply.h"
#include "shardkeep/dcp/transport.h"

namespace shardkeep {

struct Item {
  // On the rank that receives it, only `elements` means anything.
  Portion portion;
  // The number of the request that it is for, on the rank that takes it.
  int request = 0;
  int64_t bytes = 0;
};

// One large item, or a bucket of small ones.
struct Message {
  Transfer::Kind kind = Transfer::Kind::kReceive;
  int peer = 0;
  bool outgoing = false;
  int64_t bytes = 0;
  std::vector<Item> items;
};

// It has messages, or else items that this rank gives to itself.
struct Step {
  int64_t number = 0;
  // This rank's batch that it needs, or -1.
  int batch = -1;
  std::vector<Message> messages;
  std::vector<Item> own;
};

struct Schedule {
  // Collective. Sizes the requests that are for plain values.
  static absl::StatusOr<Schedule> Make(Operation& operation, Supply& supply,
                                       std::span<ReadRequest> requests);

  std::vector<Order> orders;
  int batches = 0;
  std::vector<Step> steps;
};

}  // namespace shardkeep
