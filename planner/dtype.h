// Element types, named as torch names them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep {

// Checkpoints store the names, not these numbers.
enum class DType : uint8_t {
  kBool,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3Fn,
  kFloat8E4M3FnUz,
  kFloat8E5M2,
  kFloat8E5M2FnUz,
  kFloat8E8M0FnU,
  kFloat4E2M1FnX2,
  kComplex32,
  kBComplex32,
  kComplex64,
  kComplex128,
  kBits1x8,
  kBits2x4,
  kBits4x2,
  kBits8,
  kBits16,
  kUInt1,
  kUInt2,
  kUInt3,
  kUInt4,
  kUInt5,
  kUInt6,
  kUInt7,
  kInt1,
  kInt2,
  kInt3,
  kInt4,
  kInt5,
  kInt6,
  kInt7,
};

inline constexpr int kDTypeCount = static_cast<int>(DType::kInt7) + 1;  // Internal.

// Bytes in one element: a power of two, at most 16.
int64_t SizeOf(DType dtype);

// Internal. Whether a load converts between two different types: both real floating, or complex.
bool CanCast(DType from, DType to);

// Internal. Whether an element is two real numbers.
bool IsComplex(DType dtype);
// Internal. Whether it is float16, bfloat16, float32 or float64.
bool IsOrdinaryFloat(DType dtype);

// Internal. For a type that can be cast: the least size of number that rounds to beyond its range.
double OverflowLimit(DType dtype);

inline constexpr float kLargestBFloat16 = 0x1.fep127F;

std::string ToString(DType dtype);
std::optional<DType> DTypeNamed(std::string_view name);

}  // namespace shardkeep
