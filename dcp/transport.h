// Internal: the interface for moving tensors' bytes between ranks. TransportDriver in dcp/exchange/
// calls it. There are implementations for MPI and threads in dcp/comm/, for NCCL in dcp/cuda/, and
// for gloo in python/binding/.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep {

class Device;

// One send, receive or broadcast. `bytes` is never empty and is at most 4 MiB, so a larger tensor
// travels in several transfers.
struct Transfer {
  enum class Kind : uint8_t { kReceive, kSend, kBroadcast };

  Kind kind = Kind::kReceive;
  // The rank to send to or receive from. For a broadcast, which involves every rank, the root.
  int peer = 0;
  std::span<std::byte> bytes;
};

// Runs groups of transfers. A send and its receive have the same size. Sends and receives between
// two ranks are matched in the order in which they start, and so are broadcasts. Ranks must start
// matching transfers in groups that match too.
//
// A transport is used on one thread at a time, and only Abort may block.
class Transport {
 public:
  virtual ~Transport() = default;

  // Returns the GPU whose memory the transport moves, or null for host memory.
  virtual Device* device() const { return nullptr; }

  // Starts a group of transfers, which may be empty. The memory of the transfers must stay in place
  // until the group has finished.
  virtual absl::Status Start(std::vector<Transfer> group) = 0;
  // Makes progress on the transfers. Returns how many groups have finished since the last Poll.
  // Groups count as finished in the order in which they started.
  virtual absl::StatusOr<int> Poll() = 0;

  // Gives up on every unfinished group. Returns true if the transport is sure never to touch their
  // memory again.
  virtual bool Abort() = 0;
};

}  // namespace shardkeep
