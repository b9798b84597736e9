#include "shardkeep/storage/checksum.h"

#include "shardkeep/storage/checksum_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>
#include <zlib.h>

namespace shardkeep {

uint64_t Checksum(std::span<const std::byte> data) {
#ifdef SHARDKEEP_AVX2
  if (__builtin_cpu_supports("avx2")) return ChecksumAvx2(data.data(), data.size());
#endif
  return XXH3_64bits(data.data(), data.size());
}

uint32_t Crc32(uint32_t before, std::span<const std::byte> data) {
  // zlib takes a null pointer for a request to start over.
  if (data.empty()) return before;
  return static_cast<uint32_t>(
      crc32_z(before, reinterpret_cast<const Bytef*>(data.data()), data.size()));
}

}  // namespace shardkeep
