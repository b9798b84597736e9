// CUDA tensors that are made with the CUDA runtime alone, so that any build of LibTorch will do.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "support/memory.h"
#include "support/tensors.h"

namespace shardkeep::testing {

// 0 if there is no GPU or no driver. Throws if there is a driver that does not work.
int GpuCount();

// While it lives, this thread's current GPU is the one given, and its current stream is a new one.
// Failures of CUDA are thrown.
class GpuMemory final : public Memory {
 public:
  explicit GpuMemory(int gpu);
  GpuMemory(const GpuMemory&) = delete;
  GpuMemory& operator=(const GpuMemory&) = delete;
  ~GpuMemory() override;

  State::Tensor Zeros(int64_t count, DType dtype) override;
  // The stream is slow to get to it.
  void Write(std::byte* to, std::span<const std::byte> bytes) override;
  std::vector<std::byte> Read(const std::byte* from, int64_t size) override;

  // Copies of a contiguous tensor or DTensor, to this GPU and from it.
  State Upload(const State& tensor);
  Numbers Download(const State& tensor);

 private:
  int gpu_;
  cudaStream_t stream_ = nullptr;
  // What writes copy from.
  std::vector<void*> pinned_;
};

}  // namespace shardkeep::testing
