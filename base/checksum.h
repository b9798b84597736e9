// Checksums of bytes. storage/ uses them to detect damaged files, and dcp/ to compare data between
// ranks without sending the data.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace shardkeep {

// Returns the 64-bit XXH3 hash of `data`, which is the checksum of every structure of the native
// format.
uint64_t Checksum(std::span<const std::byte> data);

inline uint64_t Checksum(std::string_view text) { return Checksum(std::as_bytes(std::span(text))); }

// The 128-bit XXH3 hash, by which an incremental save finds that bytes have not changed.
struct WideHash {
  uint64_t low = 0;
  uint64_t high = 0;

  bool operator==(const WideHash&) const = default;
};
WideHash WideHashOf(std::span<const std::byte> data, uint64_t seed);

// Returns the CRC-32 that zip files use. `before` is the CRC of the bytes that precede `data`, or 0
// if there are none.
uint32_t Crc32(uint32_t before, std::span<const std::byte> data);
// Returns the CRC-32 of two runs of bytes, one after the other, given the CRC of each and the size
// of the second.
uint32_t JoinCrcs(uint32_t first, uint32_t second, int64_t second_size);

}  // namespace shardkeep
