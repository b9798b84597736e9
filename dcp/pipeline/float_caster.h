// Casts between the four ordinary floating types, with the results of torch's and without LibTorch.
#pragma once

#include <atomic>

#include "shardkeep/dcp/array.h"

namespace shardkeep {

class FloatCaster final : public Caster {
 public:
  void Cast(const std::byte* from, DType from_type, std::byte* to, DType to_type,
            int64_t count) const override;

  // How many finite numbers have become infinite.
  int64_t overflows() const { return overflows_; }

 private:
  mutable std::atomic<int64_t> overflows_ = 0;
};

}  // namespace shardkeep
