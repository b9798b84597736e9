// The buffers that all I/O passes through.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardkeep {

inline constexpr int64_t kBufferSize = 4 << 20;
// Data is copied and checksummed in windows of this size, so that it is still in the CPU's cache
// for the second step.
inline constexpr int64_t kWindowSize = 256 << 10;

// Borrows a buffer, aligned for direct I/O, from the process's pool. Throws std::bad_alloc.
class Buffer {
 public:
  Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  std::byte* data() const { return data_; }
  std::span<std::byte> first(int64_t size) const { return {data_, static_cast<size_t>(size)}; }

 private:
  std::byte* data_;
};

}  // namespace shardkeep
