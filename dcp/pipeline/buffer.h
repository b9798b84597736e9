// The buffers that all I/O passes through.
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

// When the target of a copy will be read: while it could still be in the CPU's cache, or not.
enum class Reuse : uint8_t { kSoon, kLater };

// A buffer that is borrowed from one of the process's pools.
class Buffer {
 public:
  // In host memory, aligned for direct I/O. Throws std::bad_alloc.
  Buffer();
  // The same and, unless `device` is null, pinned.
  static absl::StatusOr<Buffer> For(Device* device);
  // In the memory of `device`, or of the host if that is null.
  static absl::StatusOr<Buffer> On(Device* device);

  std::byte* data() const { return data_.get(); }
  std::span<std::byte> first(int64_t size) const { return {data(), static_cast<size_t>(size)}; }

 private:
  class Pool;
  struct Return {
    Pool* pool;
    // How many forks lay behind the process that borrowed it.
    int generation;
    void operator()(std::byte* data) const;
  };

  Buffer(Pool& pool, std::byte* data);

  std::unique_ptr<std::byte, Return> data_;
};

}  // namespace shardkeep
