// The pooled 4 MiB buffers that all I/O passes through. The reader, FileWriter, Copier, the
// exchange and background saves borrow them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"

namespace shardkeep {

class Device;

inline constexpr int64_t kBufferSize = 4 << 20;
// Data is copied and checksummed in windows of this size, so that it is still in the CPU's cache
// for the second step.
inline constexpr int64_t kWindowSize = 256 << 10;

// Tells a copy whether its target will be read while it could still be in the CPU's cache (kSoon),
// or only later, in which case the copy may bypass the cache.
enum class Reuse : uint8_t { kSoon, kLater };

// kBufferSize bytes, borrowed from one of the process's pools and given back on destruction. The
// contents start out undefined. In host memory, the address is a multiple of kBufferSize.
class Buffer {
 public:
  // Borrows a buffer in host memory, aligned for direct I/O. Throws std::bad_alloc.
  Buffer();
  // Returns an aligned buffer in host memory for copies to and from `device`. The buffer is pinned,
  // and on the GPU's NUMA node, unless `device` is null.
  static absl::StatusOr<Buffer> For(Device* device);
  // Returns a buffer in the memory of `device`, or in host memory if `device` is null.
  static absl::StatusOr<Buffer> On(Device* device);

  // Returns a buffer that is the caller's memory at `data`, and belongs to no pool.
  static Buffer Over(std::byte* data) { return {nullptr, data}; }

  // Frees the pinned buffers and the GPUs' buffers that nobody has borrowed, and the GPUs'
  // workbenches. May wait for all work on those GPUs. Only for Shardkeep's own threads.
  static absl::Status FreeIdle();

  // Makes the kernel give a buffer in host memory its pages, which is slow the first time.
  void Touch() const;

  std::byte* data() const { return data_.get(); }
  std::span<std::byte> first(int64_t size) const { return {data(), static_cast<size_t>(size)}; }

 private:
  class Pool;
  // The deleter that gives a buffer back to its pool.
  struct Return {
    Pool* pool;
    // The pools' count of forks when the buffer was borrowed. A forked child does not have its
    // parent's buffers, and must not put them in a pool.
    int generation;
    void operator()(std::byte* data) const;
  };

  Buffer(Pool* pool, std::byte* data);

  std::unique_ptr<std::byte, Return> data_;
};

}  // namespace shardkeep
