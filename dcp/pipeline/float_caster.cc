#include "shardkeep/dcp/pipeline/float_caster.h"

namespace shardkeep {
namespace {

// Casts `count` elements, and returns how many overflowed.
template <typename From, typename To>
int64_t CastAll(const std::byte* __restrict from, std::byte* __restrict to, int64_t count) {
  int overflows = 0;
  for (int64_t i = 0; i < count; ++i) {
    reinterpret_cast<To*>(to)[i] =
        floats::Cast<To>(reinterpret_cast<const From*>(from)[i], overflows);
  }
  return overflows;
}

}  // namespace

floats::Kind FloatKindOf(DType dtype) {
  if (dtype == DType::kFloat16) return floats::Kind::kFloat16;
  if (dtype == DType::kBFloat16) return floats::Kind::kBFloat16;
  return dtype == DType::kFloat32 ? floats::Kind::kFloat32 : floats::Kind::kFloat64;
}

bool FloatCaster::Cast(const std::byte* from, DType from_type, std::byte* to, DType to_type,
                       int64_t count) const {
  const int64_t overflows = WithType(FloatKindOf(from_type), [&]<typename From>(From /*sample*/) {
    return WithType(FloatKindOf(to_type),
                    [&]<typename To>(To /*sample*/) { return CastAll<From, To>(from, to, count); });
  });
  return overflows == 0;
}

}  // namespace shardkeep
