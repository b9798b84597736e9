// XXH3 for processors that have AVX2.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardkeep {

uint64_t ChecksumAvx2(const void* data, size_t size);

}  // namespace shardkeep
