// How dcp/cuda/ calls the CUDA runtime, its driver and NCCL, which are opened when they are first
// needed: SK_CUDA(cudaSetDevice)(...), SK_DRIVER(cuLaunchKernel)(...) and SK_NCCL(ncclSend)(...).
// Only functions whose arguments are the same in CUDA 11 to 13, and in NCCL from 2.14 on, may be
// called this way.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <nccl.h>

#include "shardkeep/base/dynamic_library.h"

#define SK_CUDA(name) SK_ADDRESS_AS(::shardkeep::CudaLibrary(), #name, ::shardkeep::cuda_api::name)
#define SK_DRIVER(name) SK_ADDRESS_IN(::shardkeep::DriverLibrary(), name)
#define SK_NCCL(name) SK_ADDRESS_IN(::shardkeep::NcclLibrary(), name)

namespace shardkeep {

// The types of the runtime's functions. CUDA's own headers overload some of the names, and more of
// them with each version.
namespace cuda_api {
// NOLINTBEGIN(readability-identifier-naming, readability-named-parameter): the names are CUDA's.
cudaError_t cudaDeviceGetPCIBusId(char*, int, int);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned);
cudaError_t cudaEventDestroy(cudaEvent_t);
cudaError_t cudaEventQuery(cudaEvent_t);
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t);
cudaError_t cudaEventSynchronize(cudaEvent_t);
cudaError_t cudaFree(void*);
cudaError_t cudaGetDevice(int*);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp*, int);
const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaGetLastError();
cudaError_t cudaHostRegister(void*, size_t, unsigned);
cudaError_t cudaHostUnregister(void*);
cudaError_t cudaMalloc(void**, size_t);
cudaError_t cudaMemcpy2DAsync(void*, size_t, const void*, size_t, size_t, size_t, cudaMemcpyKind,
                              cudaStream_t);
cudaError_t cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t);
cudaError_t cudaSetDevice(int);
cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned);
cudaError_t cudaStreamDestroy(cudaStream_t);
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus*);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*);
// NOLINTEND(readability-identifier-naming, readability-named-parameter)
}  // namespace cuda_api

inline DynamicLibrary& CudaLibrary() {
  static auto& library = *new DynamicLibrary(
      "the runtime of CUDA 11, 12 or 13",
      {"libcudart.so.11.0", "libcudart.so.12", "libcudart.so.13"}, "cudaMemcpyAsync");
  return library;
}

inline DynamicLibrary& DriverLibrary() {
  static auto& library = *new DynamicLibrary("NVIDIA's driver", {"libcuda.so.1"}, "cuLaunchKernel");
  return library;
}

inline DynamicLibrary& NcclLibrary() {
  static auto& library =
      *new DynamicLibrary("NCCL 2.14 or later", {"libnccl.so.2"}, "ncclCommInitRankConfig");
  return library;
}

}  // namespace shardkeep
