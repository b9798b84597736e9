// Casts between the four ordinary floating types, with the results of torch's and without LibTorch.
#pragma once

#include "shardkeep/dcp/array.h"

namespace shardkeep {

class FloatCaster final : public Caster {
 public:
  bool Cast(const std::byte* from, DType from_type, std::byte* to, DType to_type,
            int64_t count) const override;
};

}  // namespace shardkeep
