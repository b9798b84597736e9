// XXH3 compiled for AVX2, which packaged builds of xxHash are not. This file must include nothing
// with inline functions of external linkage: the linker could pick their AVX2 versions for the
// whole program.
#include "shardkeep/base/checksum_avx2.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shardkeep {

uint64_t ChecksumAvx2(const void* data, size_t size) { return XXH3_64bits(data, size); }

}  // namespace shardkeep
