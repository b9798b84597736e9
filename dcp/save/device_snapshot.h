// A copy of a state's GPU tensors in the memory of the same GPUs. A background save with the option
// `device_memory` takes one in its call, through DeferredCopy, and reads it instead of the tensors.
#pragma once

#include <cstdint>
#include <map>
#include <span>

#include "absl/status/status.h"
#include "shardkeep/dcp/state/flat_state.h"

namespace shardkeep {

// The memory is kept from one save to the next, because allocating and freeing it may wait for the
// GPU. For one thread at a time.
class DeviceSnapshot {
 public:
  // Queues copies of as many of `leaves`, in their order, as fit into `limit` bytes. Points the
  // regions of those leaves at the copies, and marks them as steady. Leaves out the leaves of a GPU
  // that has no room. Only for Shardkeep's own threads, as is Free.
  absl::Status Take(std::span<Leaf* const> leaves, int64_t limit);
  absl::Status Free();

 private:
  // Makes the block of each GPU at least as large as `needs` says, unless the GPU has no room.
  absl::Status Reserve(const std::map<Device*, int64_t>& needs, int64_t limit);

  std::map<Device*, std::span<std::byte>> blocks_;
  bool has_warned_ = false;
};

}  // namespace shardkeep
