// A GPU, as the engine sees it. Only dcp/cuda knows that it is CUDA's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace shardkeep {

class Transport;

// `count` rows of `width` bytes. A pitch is the distance between rows, and at least `width`.
struct RowCopy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  int64_t width = 0;
  int64_t count = 1;
  int64_t from_pitch = 0;
  int64_t to_pitch = 0;
};

// Thread-safe, and lives as long as the process. It has one queue of copies, which run in order.
class Device {
 public:
  virtual ~Device() = default;

  // The same in all processes that use this GPU, and in no others.
  virtual const std::string& identity() const = 0;

  // Makes later copies wait for the work that is now on a stream of the caller's.
  virtual absl::Status Follow(void* stream) = 0;

  // Rank 0 makes an invitation, and with it every rank makes its end of a transport between GPUs.
  // Connect does not wait for the other ranks: the transport's first group does, and fails if need
  // be.
  virtual absl::StatusOr<std::string> Invite() = 0;
  virtual std::unique_ptr<Transport> Connect(const std::string& invitation, int rank, int size) = 0;

  // The rest may change the thread's current GPU, and so is for Shardkeep's own threads.

  // Each end is in this GPU's memory or in the host's.
  virtual absl::Status Enqueue(const RowCopy& copy) = 0;
  // Sleeps until everything in the queue is done.
  virtual absl::Status Finish() = 0;

  // Both are for good. Pinned memory serves every GPU.
  virtual absl::Status Pin(std::span<std::byte> host_memory) = 0;
  virtual absl::StatusOr<std::byte*> Allocate(int64_t size) = 0;
};

}  // namespace shardkeep
