// Internal: moving tensors' bytes between ranks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep {

class Device;

// Never empty, and at most 4 MiB: a tensor of any size travels in parts.
struct Transfer {
  enum class Kind : uint8_t { kReceive, kSend, kBroadcast };

  Kind kind = Kind::kReceive;
  // For a broadcast, which involves every rank, its root.
  int peer = 0;
  std::span<std::byte> bytes;
};

// A send and its receive have the same size, and those between two ranks match in the order in
// which they start. So do broadcasts. Ranks start matching transfers in groups that match too.
//
// It is used on one thread at a time, and only Abort may block.
class Transport {
 public:
  virtual ~Transport() = default;

  // Whose memory it moves, or null for the host's.
  virtual Device* device() const { return nullptr; }

  // The group may be empty. Its memory stays in place until it has finished.
  virtual absl::Status Start(std::vector<Transfer> group) = 0;
  // Moves transfers along. Returns how many more groups have finished, in the order of starting.
  virtual absl::StatusOr<int> Poll() = 0;

  // Gives up on every unfinished group. Returns whether their memory is sure to be left alone.
  virtual bool Abort() = 0;
};

}  // namespace shardkeep
