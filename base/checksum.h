// Checksums.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace shardkeep {

// That of every structure of our own format: XXH3, 64 bits.
uint64_t Checksum(std::span<const std::byte> data);

inline uint64_t Checksum(std::string_view text) { return Checksum(std::as_bytes(std::span(text))); }

// That of zip files, continued from `before`, which is 0 at the start.
uint32_t Crc32(uint32_t before, std::span<const std::byte> data);
// The CRC of two runs, one after the other.
uint32_t JoinCrcs(uint32_t first, uint32_t second, int64_t second_size);

}  // namespace shardkeep
