// How dcp/cuda/ calls the CUDA runtime and NCCL, which are opened when they are first needed:
// SK_CUDA(cudaSetDevice)(...) and SK_NCCL(ncclSend)(...). Only functions whose arguments are the
// same in CUDA 11 to 13, and in NCCL from 2.14 on, may be called this way.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include "shardkeep/base/dynamic_library.h"

#define SK_CUDA(name) SK_ADDRESS_IN(::shardkeep::CudaLibrary(), name)
#define SK_NCCL(name) SK_ADDRESS_IN(::shardkeep::NcclLibrary(), name)

namespace shardkeep {

inline DynamicLibrary& CudaLibrary() {
  static auto& library = *new DynamicLibrary(
      "the runtime of CUDA 11, 12 or 13",
      {"libcudart.so.11.0", "libcudart.so.12", "libcudart.so.13"}, "cudaMemcpyAsync");
  return library;
}

inline DynamicLibrary& NcclLibrary() {
  static auto& library =
      *new DynamicLibrary("NCCL 2.14 or later", {"libnccl.so.2"}, "ncclCommInitRankConfig");
  return library;
}

}  // namespace shardkeep
