// NVIDIA GPUs, through the CUDA runtime.
#pragma once

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/device.h"

namespace shardkeep {

// The same object each time for one index. Nothing touches the driver before the first call.
absl::StatusOr<Device*> CudaDevice(int index);

// A cudaError_t as a status. `doing` completes "CUDA cannot".
absl::Status CheckCuda(int code, const char* doing);

}  // namespace shardkeep
