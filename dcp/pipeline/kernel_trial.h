// A GPU's driver compiles the kernels anew on each machine, so each process tries them out before
// it trusts them with a checkpoint. dcp/cuda/cuda_workbench.cc calls TryKernels.
#pragma once

#include "absl/status/status.h"
#include "shardkeep/dcp/pipeline/device.h"

namespace shardkeep {

// Runs jobs of every kind on `bench`, which nobody else may be using, and on the CPU. Returns an
// error if the results differ in any bit. Waits for the queue of `device`.
absl::Status TryKernels(Device& device, Workbench& bench);

}  // namespace shardkeep
