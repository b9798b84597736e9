// Hashes regions where they lie, with a hash that a GPU and a CPU compute alike (kernels::HashRun).
// The fingerprints of replicas use it in a job with GPUs, and DeferredCopy to notice writes.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/copier.h"

namespace shardkeep {

// Calls `take` with the elements of a region in any memory, in row-major order, a window at a time.
absl::Status ForEachWindow(const Region& region,
                           absl::FunctionRef<void(std::span<const std::byte>)> take);

// Returns the hash that RegionHasher gives `region`, computed on the calling thread.
absl::StatusOr<uint64_t> HashOnCpu(const Region& region);

// For one of Shardkeep's own threads at a time.
class RegionHasher {
 public:
  // Starts to hash the elements of `region`, in row-major order, as they are at this point of its
  // GPU's queue. The CPU hashes a region at once if the GPU cannot.
  absl::Status Add(const Region& region);
  // Adds all work to the GPUs' queues, and does not wait for it.
  absl::Status Flush();
  // Returns the hashes, in the order of Add. Call once.
  absl::StatusOr<std::vector<uint64_t>> Finish();

 private:
  // The work of one GPU.
  struct Lane {
    std::shared_ptr<Workbench> bench;
    // The hashes on the GPU, and room there for the elements that a kernel cannot read in place.
    Buffer sums;
    std::optional<Buffer> room;
    int64_t room_used = 0;
    // For each of `sums`, its position in `hashes_`.
    std::vector<size_t> positions;
    std::vector<kernels::HashRun> runs;
  };

  // Returns the lane of a GPU, or null if the GPU cannot take another region.
  absl::StatusOr<Lane*> LaneOf(Device* device);
  // Hashes a region by way of copies in the lane's room.
  absl::Status AddCopies(const Region& region, uint64_t* sum, Lane& lane);
  absl::Status Launch(Lane& lane);

  std::vector<uint64_t> hashes_;
  std::map<Device*, Lane> lanes_;
  Copier copier_;
  BusyGpus busy_;
};

}  // namespace shardkeep
