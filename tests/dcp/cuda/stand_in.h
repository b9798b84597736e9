// A stand-in for CUDA's runtime and driver and for NCCL, which shardkeep_cuda_tests links in their
// place. stand_in_cuda.cc, stand_in_driver.cc and stand_in_nccl.cc implement it. stand_in_test.cc
// and traffic_test.cc use this header to count calls and inject faults.
//
// The stand-in is harsher than the real libraries. A GPU's memory is host memory at another
// address, so a CPU that touches it crashes. A stream has a thread of its own, and runs nothing
// until something waits for it, so a missing wait always gives stale data. A send ends only while
// its receive is running.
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

// Totals since the process began.
struct Counts {
  int64_t pinned_bytes = 0;
  int64_t unpinned_bytes = 0;
  int64_t allocated_bytes = 0;
  int64_t freed_bytes = 0;
  // The bytes copied to or from host memory that is not pinned.
  int64_t pageable_bytes = 0;
  // How often each GPU was made current, which makes a context on it.
  std::vector<int64_t> selections = std::vector<int64_t>(kGpus);
  // The copies between the host and a GPU, and their bytes.
  int64_t pcie_copies = 0;
  int64_t pcie_bytes = 0;
  int64_t launches = 0;
  // The calls that make the host wait for a stream or an event.
  int64_t waits = 0;
  int64_t communicators = 0;
  int64_t aborts = 0;
  int64_t sent_bytes = 0;
  int64_t broadcast_bytes = 0;
};

// The faults to inject. A GPU or a rank of -1 means none.
struct Faults {
  // Make cudaStreamWaitEvent, or cudaEventSynchronize, do nothing, as if the caller had left it
  // out.
  bool skip_stream_waits = false;
  bool skip_event_waits = false;
  bool out_of_memory = false;
  // The size of the allocations that fail although others succeed.
  int64_t refused_size = -1;
  // Make the driver refuse the kernels, or leave out the first thread of each.
  bool no_kernels = false;
  bool wrong_kernels = false;
  // The GPU on which an earlier kernel has failed.
  int broken_gpu = -1;
  // The NCCL ranks whose kernels never end. `wedged_rank` reports nothing, and `failing_rank`
  // reports an asynchronous error.
  int wedged_rank = -1;
  int failing_rank = -1;
  // The NCCL rank that fails to join its communicator.
  int unwelcome_rank = -1;
  // A stream on which some thread is capturing a graph, in CUDA's default mode.
  cudaStream_t capturing = nullptr;
};

Counts Count();
void SetFaults(const Faults& faults);
// Returns a description of each breach of CUDA's or NCCL's rules since the last call.
std::vector<std::string> TakeViolations();

// The declarations below are for the stand-in's own files. World::mutex guards all of
// their shared state, and must be held to call BreaksCapture, Backing and Enqueue.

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
// Returns whether a call that waits or allocates would break another thread's capture of a graph.
bool BreaksCapture();
// Returns the host memory behind `size` bytes at a GPU address, or null if those bytes do not all
// lie in one allocation on `gpu`.
std::byte* Backing(const void* address, size_t size, int gpu);
// Adds `work` to the end of `stream`. `work` runs with the lock held, and may release it to wait.
void Enqueue(cudaStream_t stream, std::function<void(Lock&)> work);

}  // namespace shardkeep::stand_in
