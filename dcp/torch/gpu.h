// Translates LibTorch's devices and streams to the engine's. TorchArray::Open in tensor.cc calls
// FindGpu for each tensor that is not on the CPU.
#pragma once

#include <c10/core/Device.h>

#include "shardkeep/dcp/array.h"

namespace shardkeep {

// Sets `view.device` to the GPU `device`, and `view.stream` to this thread's current stream on that
// GPU. Returns Unimplemented if the device is not CUDA's, or if the build has no CUDA.
absl::Status FindGpu(c10::Device device, View& view);

}  // namespace shardkeep
