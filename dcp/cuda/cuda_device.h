// The engine's Device for NVIDIA GPUs, through the CUDA runtime. FindGpu in dcp/torch/ and the NCCL
// transport call these functions.
#pragma once

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/device.h"

namespace shardkeep {

// Returns the Device for the GPU with CUDA's `index`: the same object each time, which is never
// destroyed. Nothing touches the CUDA driver before the first call.
absl::StatusOr<Device*> CudaDevice(int index);

// Makes GPU `index` current on one of Shardkeep's own threads. It also exempts the thread from the
// rule by which a wait or an allocation would break a CUDA graph that the trainer is capturing.
absl::Status SelectGpu(int index);

// Converts `code`, a cudaError_t, to a status, and clears CUDA's last error. `doing` completes the
// message "CUDA cannot ...", as in "pin a buffer".
absl::Status CheckCuda(int code, const char* doing);

}  // namespace shardkeep
