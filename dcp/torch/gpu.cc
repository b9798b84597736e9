#include "shardkeep/dcp/torch/gpu.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"

#ifdef SHARDKEEP_WITH_CUDA
#include "shardkeep/dcp/cuda/cuda_device.h"
#endif

namespace shardkeep {
namespace {

// Returns the native handle of `stream`. With a release of LibTorch that does not give out handles,
// waits for the stream instead and returns null, since any stream will then do.
template <typename Stream>
void* HandleOf(const Stream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return stream.native_handle();
  } else {
    stream.synchronize();
    return nullptr;
  }
}

}  // namespace

absl::Status FindGpu(c10::Device device, [[maybe_unused]] View& view) {
  if (!device.is_cuda()) {
    return absl::UnimplementedError(absl::StrCat("the tensor is on ", device.str(),
                                                 ", and only CPU and CUDA tensors are supported"));
  }
#ifdef SHARDKEEP_WITH_CUDA
  SK_ASSIGN_OR_RETURN(view.device, CudaDevice(device.index()));
  view.stream = HandleOf(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return absl::OkStatus();
#else
  return absl::UnimplementedError(
      absl::StrCat("the tensor is on ", device.str(),
                   ", and Shardkeep was built without the CUDA toolkit or NCCL"));
#endif
}

}  // namespace shardkeep
