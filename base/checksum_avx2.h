// XXH3 for processors that have AVX2. Only checksum.cc calls it, after checking the
// processor.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardkeep {

uint64_t ChecksumAvx2(const void* data, size_t size);
void WideHashAvx2(const void* data, size_t size, uint64_t seed, uint64_t& low, uint64_t& high);

}  // namespace shardkeep
