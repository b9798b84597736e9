// Small conversions between bytes, strings and numbers. The file formats and stores in storage/ use
// them, as do dcp/pipeline/, dcp/state/ and the socket code in dcp/comm/.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

namespace shardkeep {

static_assert(std::endian::native == std::endian::little,
              "tensors are stored as they are in memory");

inline std::span<const std::byte> AsBytes(std::string_view text) {
  return std::as_bytes(std::span(text));
}

inline std::span<std::byte> AsWritableBytes(std::string& text) {
  return std::as_writable_bytes(std::span(text));
}

// Appends `number` to `out` as 8 little-endian bytes.
inline void AppendFixed64(uint64_t number, std::string& out) {
  out.resize(out.size() + sizeof number);
  std::memcpy(out.data() + out.size() - sizeof number, &number, sizeof number);
}

// Returns the little-endian number at the start of `bytes`, which must have at least 8 bytes.
inline uint64_t Fixed64(std::string_view bytes) {
  uint64_t number = 0;
  std::memcpy(&number, bytes.data(), sizeof number);
  return number;
}

// RoundDown and RoundUp round to a multiple of `unit`. `number` must not be negative.
inline int64_t RoundDown(int64_t number, int64_t unit) { return number / unit * unit; }
inline int64_t RoundUp(int64_t number, int64_t unit) { return RoundDown(number + unit - 1, unit); }

}  // namespace shardkeep
