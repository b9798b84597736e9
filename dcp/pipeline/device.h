// The interface through which the engine uses a GPU without including CUDA. dcp/cuda/ implements
// it. Copier, Buffer, FlatState and the exchange call it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"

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

// One GPU, with one queue of copies that run in order. A Device is thread-safe, and lives as long
// as the process.
class Device {
 public:
  virtual ~Device() = default;

  // Returns bytes that identify the GPU: equal in all processes that use this GPU, and different
  // for any other GPU.
  virtual const std::string& identity() const = 0;

  // Makes later copies wait for the work that has been put on `stream`, a stream of the caller's.
  virtual absl::Status Follow(void* stream) = 0;

  // Invite and Connect set up a transport between GPUs. Rank 0 calls Invite, and every rank passes
  // the resulting invitation to Connect to get its end of the transport. Connect does not wait for
  // the other ranks: the transport's first group of transfers does, and fails if they cannot
  // connect.
  virtual absl::StatusOr<std::string> Invite() = 0;
  virtual std::unique_ptr<Transport> Connect(const std::string& invitation, int rank, int size) = 0;

  // The functions below may change the calling thread's current GPU, so only Shardkeep's own
  // threads may call them.

  // Adds copies to the queue, which may run in any order among themselves. Each source and target
  // is in this GPU's memory or in the host's. Only a single copy fails cleanly if its GPU memory
  // has been freed.
  virtual absl::Status Enqueue(std::span<const RowCopy> copies) = 0;
  // Sleeps until everything in the queue is done.
  virtual absl::Status Finish() = 0;

  // Pins host memory for copies to and from any GPU. The memory is never unpinned.
  virtual absl::Status Pin(std::span<std::byte> host_memory) = 0;
  // Allocates `size` bytes on this GPU. The memory is never freed.
  virtual absl::StatusOr<std::byte*> Allocate(int64_t size) = 0;
};

}  // namespace shardkeep
