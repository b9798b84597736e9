// The interfaces through which the engine uses a GPU without including CUDA. dcp/cuda/ implements
// them. Copier, Buffer, RegionHasher, FlatState and the exchange call them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/kernels.h"

namespace shardkeep {

class Transport;

// A copy of `count` rows of `width` bytes. A pitch is the distance in bytes from the start of one
// row to the start of the next, and is at least `width` if there are several rows.
struct RowCopy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  int64_t width = 0;
  int64_t count = 1;
  int64_t from_pitch = 0;
  int64_t to_pitch = 0;
  // Which end of the copy is in host memory. At most one is.
  bool from_host = false;
  bool to_host = false;
};

// A GPU's kernels, and the scratch memory in which they pack what is to cross PCIe. The functions
// add work to the queue of the Device, and only Shardkeep's own threads may call them.
//
// A kernel that touches freed memory ends every use of the GPU in the process, so no job may have
// an address that the caller could free meanwhile.
class Workbench {
 public:
  // How many words of flags the scratch memory has, behind room for one Buffer.
  static constexpr int64_t kFlags = 8 << 10;

  virtual ~Workbench() = default;

  // The jobs of one call may run in any order.
  virtual absl::Status Launch(std::span<const kernels::Run> jobs) = 0;
  virtual absl::Status Launch(std::span<const kernels::Conversion> jobs) = 0;
  virtual absl::Status Launch(std::span<const kernels::HashRun> jobs) = 0;
  virtual absl::Status Zero(std::byte* gpu_memory, int64_t size) = 0;

  // All threads share the scratch memory. A thread holds `scratch_mutex` while it queues work that
  // uses the memory, and since the queue runs in order, nobody need wait for that work.
  virtual std::byte* scratch() const = 0;
  std::mutex scratch_mutex;
};

// One GPU, with one queue of work that runs in order. A Device is thread-safe, and lives as long as
// the process.
class Device {
 public:
  virtual ~Device() = default;

  // Returns bytes that identify the GPU: equal in all processes that use this GPU, and different
  // for any other GPU.
  virtual const std::string& identity() const = 0;
  // Returns the NUMA node that the GPU is attached to, or -1 if that is not known.
  virtual int numa_node() const = 0;

  // Makes the queue's later work wait for the work that has been put on `stream`, a stream of the
  // caller's. Also sets up the workbench, if there is none.
  virtual absl::Status Follow(void* stream) = 0;
  // Makes later work on the caller's `stream` wait for what is in the queue. The host does not
  // wait.
  virtual absl::Status Lead(void* stream) = 0;

  // Returns null if the GPU has no room for the scratch memory, or cannot run the kernels.
  virtual std::shared_ptr<Workbench> workbench() = 0;

  // Invite and Connect set up a transport between GPUs. Rank 0 calls Invite, and every rank passes
  // the resulting invitation to Connect to get its end of the transport. Connect does not wait for
  // the other ranks: the transport's first group of transfers does, and fails if they cannot
  // connect.
  virtual absl::StatusOr<std::string> Invite() = 0;
  virtual std::unique_ptr<Transport> Connect(const std::string& invitation, int rank, int size) = 0;

  // The functions below may change the calling thread's current GPU, so only Shardkeep's own
  // threads may call them.

  // Adds a copy to the queue. Its source and its target are in this GPU's memory or in the host's.
  // Fails cleanly if the GPU memory has been freed.
  virtual absl::Status Enqueue(const RowCopy& copy) = 0;
  // Sleeps until everything in the queue is done.
  virtual absl::Status Finish() = 0;

  // Pins host memory for copies to and from any GPU.
  virtual absl::Status Pin(std::span<std::byte> host_memory) = 0;
  virtual absl::StatusOr<std::byte*> Allocate(int64_t size) = 0;

  // These three undo Pin, Allocate and the setting up of the workbench. Each may wait for all work
  // on the GPU, the trainer's too. A workbench lasts until its last user is done with it.
  virtual absl::Status Unpin(std::byte* host_memory) = 0;
  virtual absl::Status Free(std::byte* gpu_memory) = 0;
  virtual void DropWorkbench() = 0;
};

}  // namespace shardkeep
