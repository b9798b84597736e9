// Casts between float16, bfloat16, float32 and float64, with the same results as torch. Exports and
// conversions (dcp/export/) use it, so that the `shardkeep` command needs no LibTorch.
#pragma once

#include "shardkeep/dcp/array.h"
#include "shardkeep/dcp/pipeline/float_bits.h"

namespace shardkeep {

// Returns the kind of a `dtype` for which IsOrdinaryFloat is true.
floats::Kind FloatKindOf(DType dtype);

class FloatCaster final : public Caster {
 public:
  bool Cast(const std::byte* from, DType from_type, std::byte* to, DType to_type,
            int64_t count) const override;
};

}  // namespace shardkeep
