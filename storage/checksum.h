// The checksum of every format structure: XXH3, 64 bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace shardkeep {

uint64_t Checksum(std::span<const std::byte> data);

inline uint64_t Checksum(std::string_view text) { return Checksum(std::as_bytes(std::span(text))); }

}  // namespace shardkeep
