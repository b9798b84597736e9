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
// contents start out undefined.
class Buffer {
 public:
  // Borrows a buffer in host memory, aligned for direct I/O. Throws std::bad_alloc.
  Buffer();
  // Returns an aligned buffer in host memory for copies to and from `device`. The buffer is pinned
  // unless `device` is null.
  static absl::StatusOr<Buffer> For(Device* device);
  // Returns a buffer in the memory of `device`, or in host memory if `device` is null.
  static absl::StatusOr<Buffer> On(Device* device);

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

  Buffer(Pool& pool, std::byte* data);

  std::unique_ptr<std::byte, Return> data_;
};

}  // namespace shardkeep
