// The engine's Workbench for NVIDIA GPUs, which launches kernels.ptx through CUDA's driver. The
// Device of cuda_device.cc sets one up.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/device.h"

namespace shardkeep {

// Returns a workbench for `device`, whose index in CUDA is `index` and whose queue is `stream`.
// Returns ResourceExhausted if the GPU has no room, and another error if it cannot run the kernels,
// or if they give other results than the CPU does. Only for Shardkeep's own threads.
absl::StatusOr<std::shared_ptr<Workbench>> MakeWorkbench(Device& device, int index,
                                                         cudaStream_t stream);

}  // namespace shardkeep
