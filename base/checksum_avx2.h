// XXH3 for processors that have AVX2. Only Checksum in checksum.cc calls it, after checking the
// processor.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardkeep {

uint64_t ChecksumAvx2(const void* data, size_t size);

}  // namespace shardkeep
