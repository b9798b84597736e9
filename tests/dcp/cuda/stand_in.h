// A stand-in for the CUDA runtime and NCCL, which a test program links in their place.
//
// It is harsher than they are. A GPU's memory is host memory at another address, so a CPU that
// touches it crashes. A stream has a thread of its own, and runs nothing until something waits for
// it, so a missing wait always gives stale data. A send ends only while its receive is running.
#pragma once

#include <cuda_runtime_api.h>

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace shardkeep::stand_in {

inline constexpr int kGpus = 4;

struct Counts {
  int64_t pinned_bytes = 0;
  int64_t allocated_bytes = 0;
  // Copied to or from host memory that is not pinned.
  int64_t pageable_bytes = 0;
  // How often each GPU was made current, which makes a context on it.
  std::vector<int64_t> selections = std::vector<int64_t>(kGpus);
  int64_t communicators = 0;
  int64_t aborts = 0;
  int64_t sent_bytes = 0;
  int64_t broadcast_bytes = 0;
};

struct Faults {
  // As if the caller of cudaStreamWaitEvent, or of cudaEventSynchronize, had left it out.
  bool skip_stream_waits = false;
  bool skip_event_waits = false;
  bool out_of_memory = false;
  // The GPU on which an earlier kernel has failed.
  int broken_gpu = -1;
  // The NCCL rank whose kernels never end: without a word, or with an asynchronous error.
  int wedged_rank = -1;
  int failing_rank = -1;
  // The NCCL rank that cannot join.
  int unwelcome_rank = -1;
};

Counts Count();
void SetFaults(const Faults& faults);
// What the libraries' rules forbid and has happened since the last call.
std::vector<std::string> TakeViolations();

// The rest is shared by the stand-in's two halves. All of it is guarded by the one mutex.

using Lock = std::unique_lock<std::mutex>;

struct World {
  static World& Get();

  std::mutex mutex;
  std::condition_variable changed;
  Counts counts;
  Faults faults;
  int running_nccl_kernels = 0;
  std::vector<std::string> violations;
};

int CurrentGpu();
// Where a GPU's bytes really are, or null if they do not all lie in one allocation on it.
std::byte* Backing(const void* address, size_t size, int gpu);
// `work` runs with the lock, which it may give up to wait.
void Enqueue(cudaStream_t stream, std::function<void(Lock&)> work);

}  // namespace shardkeep::stand_in
