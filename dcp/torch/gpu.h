// From LibTorch's devices and streams to the engine's.
#pragma once

#include <c10/core/Device.h>

#include "shardkeep/dcp/array.h"

namespace shardkeep {

// Sets the device of a view, and its stream to this thread's current one there.
absl::Status FindGpu(c10::Device device, View& view);

}  // namespace shardkeep
