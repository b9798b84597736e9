// CUDA tensors for tests, made with the CUDA runtime alone, so that any build of LibTorch will do.
// Used by the tests in tests/dcp/cuda and by tests/programs/transfers.cc.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <vector>

#include "support/memory.h"
#include "support/tensors.h"

namespace shardkeep::testing {

// Returns the number of GPUs, or 0 if there is no driver. Throws if there is a driver that does not
// work.
int GpuCount();

// The memory of one GPU. The constructor makes `gpu` the calling thread's current GPU, and gives
// the thread a stream of its own, which is current until the object is destroyed. All methods throw
// if CUDA fails.
class GpuMemory final : public Memory {
 public:
  explicit GpuMemory(int gpu);
  GpuMemory(const GpuMemory&) = delete;
  GpuMemory& operator=(const GpuMemory&) = delete;
  ~GpuMemory() override;

  State::Tensor Zeros(int64_t count, DType dtype) override;
  // Queues the copy on the stream behind a delay of 2 ms, so that code which fails to wait for the
  // stream sees stale data.
  void Write(std::byte* to, std::span<const std::byte> bytes) override;
  std::vector<std::byte> Read(const std::byte* from, int64_t size) override;

  // Upload returns a copy of a host tensor on this GPU, and Download returns the elements of a
  // tensor on this GPU. Both take a contiguous tensor or DTensor.
  State Upload(const State& tensor);
  Numbers Download(const State& tensor);

 private:
  int gpu_;
  cudaStream_t stream_ = nullptr;
  // The pinned host buffers that Write's queued copies read from. The destructor frees them.
  std::vector<void*> pinned_;
};

}  // namespace shardkeep::testing
