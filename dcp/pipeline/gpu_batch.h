// Gathers many small, strided or casting copies into a few operations of a GPU. Copies to the host
// are packed in the Workbench's scratch memory and cross PCIe as one, and copies from the host go
// the other way. Each Copier has a GpuBatch.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/dcp/pipeline/device.h"
#include "shardkeep/planner/box.h"

namespace shardkeep {

class GpuBatch {
 public:
  enum class Way : uint8_t { kToHost, kFromHost, kWithin };

  // Which GPU a copy involves, and how. Unless the copy is within the GPU, `host` has the addresses
  // of its bytes in host memory. Those lie in one Buffer and, for a copy to the host, have no gaps.
  struct Route {
    Device* device = nullptr;
    Way way = Way::kWithin;
    Range host;
  };

  // Returns whether `device` has a workbench, which every GPU of the routes below must have.
  bool CanUse(Device* device);

  absl::Status Add(const Route& route, const kernels::Run& run);
  // `flag` is null, or a word in pinned memory that is to say whether the job's cast has
  // overflowed. Each flag must be the word after the one before, until the next Flush.
  absl::Status Add(const Route& route, kernels::Conversion job, uint64_t* flag);

  // Lets copies to one Buffer overwrite the bytes between their targets, so that they can cross
  // PCIe as one. The targets must then be added in the order of their addresses.
  void OverwriteGaps() { overwrites_gaps_ = true; }

  // Adds what has been gathered to the GPU's queue.
  absl::Status Flush();

 private:
  // Flushes the batch unless a copy with `route` can join it, and then extends it by that route.
  absl::Status Join(const Route& route);
  absl::Status Queue();

  bool overwrites_gaps_ = false;
  // The last GPU that CanUse was asked about, and its workbench.
  Device* asked_ = nullptr;
  std::shared_ptr<Workbench> found_;

  // The route of the whole batch, and the workbench of its GPU. The jobs' host addresses are
  // already replaced by those in the scratch memory.
  Route route_;
  std::shared_ptr<Workbench> bench_;
  std::vector<kernels::Run> runs_;
  std::vector<kernels::Conversion> conversions_;
  // The flags of the conversions, in host memory.
  std::span<uint64_t> flags_;
};

}  // namespace shardkeep
