#include "shardkeep/planner/dtype.h"

#include <array>
#include <limits>

namespace shardkeep {
namespace {

// A load casts only within kReal or within kComplex. A kExact type is never cast.
enum class Family : uint8_t { kExact, kReal, kComplex };
using enum Family;

struct Traits {
  std::string_view name;
  int size;
  Family family;
};

// The traits of each type, in the order of DType.
constexpr std::array<Traits, kDTypeCount> kTraits = {{
    {"bool", 1, kExact},
    {"uint8", 1, kExact},
    {"uint16", 2, kExact},
    {"uint32", 4, kExact},
    {"uint64", 8, kExact},
    {"int8", 1, kExact},
    {"int16", 2, kExact},
    {"int32", 4, kExact},
    {"int64", 8, kExact},
    {"float16", 2, kReal},
    {"bfloat16", 2, kReal},
    {"float32", 4, kReal},
    {"float64", 8, kReal},
    {"float8_e4m3fn", 1, kReal},
    {"float8_e4m3fnuz", 1, kReal},
    {"float8_e5m2", 1, kReal},
    {"float8_e5m2fnuz", 1, kReal},
    {"float8_e8m0fnu", 1, kReal},
    {"float4_e2m1fn_x2", 1, kExact},
    {"complex32", 4, kComplex},
    {"bcomplex32", 4, kExact},
    {"complex64", 8, kComplex},
    {"complex128", 16, kComplex},
    {"bits1x8", 1, kExact},
    {"bits2x4", 1, kExact},
    {"bits4x2", 1, kExact},
    {"bits8", 1, kExact},
    {"bits16", 2, kExact},
    {"uint1", 1, kExact},
    {"uint2", 1, kExact},
    {"uint3", 1, kExact},
    {"uint4", 1, kExact},
    {"uint5", 1, kExact},
    {"uint6", 1, kExact},
    {"uint7", 1, kExact},
    {"int1", 1, kExact},
    {"int2", 1, kExact},
    {"int3", 1, kExact},
    {"int4", 1, kExact},
    {"int5", 1, kExact},
    {"int6", 1, kExact},
    {"int7", 1, kExact},
}};

const Traits& TraitsOf(DType dtype) { return kTraits[static_cast<size_t>(dtype)]; }

}  // namespace

int64_t SizeOf(DType dtype) { return TraitsOf(dtype).size; }

bool CanCast(DType from, DType to) {
  return TraitsOf(from).family != kExact && TraitsOf(from).family == TraitsOf(to).family;
}

bool IsComplex(DType dtype) { return TraitsOf(dtype).family == kComplex; }

bool IsOrdinaryFloat(DType dtype) { return TraitsOf(dtype).family == kReal && SizeOf(dtype) > 1; }

double OverflowLimit(DType dtype) {
  using enum DType;
  switch (dtype) {
    case kFloat8E4M3FnUz:
      return 248;
    case kFloat8E4M3Fn:
      return 464;
    case kFloat8E5M2:
    case kFloat8E5M2FnUz:
      return 61440;
    case kFloat16:
    case kComplex32:
      return 65520;
    case kFloat8E8M0FnU:
      return 0x1.8p127;
    case kBFloat16:
      return 0x1.ffp127;
    case kFloat32:
    case kComplex64:
      return 0x1.ffffffp127;
    default:
      return std::numeric_limits<double>::infinity();
  }
}

std::string ToString(DType dtype) { return std::string(TraitsOf(dtype).name); }

std::optional<DType> DTypeNamed(std::string_view name) {
  for (size_t i = 0; i < kTraits.size(); ++i) {
    if (kTraits[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace shardkeep
