// XXH3 compiled for AVX2, which packaged builds of xxHash are not. This file must include nothing
// with inline functions of external linkage: the linker could pick their AVX2 versions for the
// whole program.
#include "shardkeep/base/checksum_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shardkeep {

uint64_t ChecksumAvx2(const void* data, size_t size) { return XXH3_64bits(data, size); }

void WideHashAvx2(const void* data, size_t size, uint64_t seed, uint64_t& low, uint64_t& high) {
  const XXH128_hash_t hash = XXH3_128bits_withSeed(data, size, seed);
  low = hash.low64;
  high = hash.high64;
}

}  // namespace shardkeep
