#include "shardkeep/base/checksum.h"

#include "shardkeep/base/checksum_avx2.h"

#define XXH_INLINE_ALL
#include <libdeflate.h>
#include <xxhash.h>
#include <zlib.h>

namespace shardkeep {

uint64_t Checksum(std::span<const std::byte> data) {
#ifdef SHARDKEEP_AVX2
  if (__builtin_cpu_supports("avx2")) return ChecksumAvx2(data.data(), data.size());
#endif
  return XXH3_64bits(data.data(), data.size());
}

WideHash WideHashOf(std::span<const std::byte> data, uint64_t seed) {
#ifdef SHARDKEEP_AVX2
  if (__builtin_cpu_supports("avx2")) {
    WideHash hash;
    WideHashAvx2(data.data(), data.size(), seed, hash.low, hash.high);
    return hash;
  }
#endif
  const XXH128_hash_t hash = XXH3_128bits_withSeed(data.data(), data.size(), seed);
  return {hash.low64, hash.high64};
}

uint32_t Crc32(uint32_t before, std::span<const std::byte> data) {
  // Empty data may have a null pointer, which libdeflate would take as a request to start over.
  return data.empty() ? before : libdeflate_crc32(before, data.data(), data.size());
}

uint32_t JoinCrcs(uint32_t first, uint32_t second, int64_t second_size) {
  return static_cast<uint32_t>(crc32_combine(first, second, second_size));
}

}  // namespace shardkeep
