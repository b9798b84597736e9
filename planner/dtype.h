// The element types of tensors, named as torch names them. Array and the catalog use DType, so that
// the engine and the file formats need not include LibTorch.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardkeep {

// An element type. Checkpoints store its name, not its number in this enum.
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

// Returns the size of one element in bytes: a power of two, at most 16.
int64_t SizeOf(DType dtype);

// Internal. Returns whether a load can convert between two different types: both must be real
// floating-point types, or both complex.
bool CanCast(DType from, DType to);

// Internal. Returns whether `dtype` is complex32, complex64 or complex128.
bool IsComplex(DType dtype);
// Internal. Returns whether `dtype` is float16, bfloat16, float32 or float64.
bool IsOrdinaryFloat(DType dtype);

// Internal. Returns the least magnitude that rounds to beyond the range of `dtype`, such as 65520
// for float16. Infinity for float64, complex128 and types that cannot be cast.
double OverflowLimit(DType dtype);

inline constexpr float kLargestBFloat16 = 0x1.fep127F;

// Returns torch's name for the type, such as "bfloat16".
std::string ToString(DType dtype);
// Returns the type for which ToString gives `name`, or nullopt.
std::optional<DType> DTypeNamed(std::string_view name);

}  // namespace shardkeep
