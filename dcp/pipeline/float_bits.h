// The arithmetic of casts between float16, bfloat16, float32 and float64, with the same results as
// torch. FloatCaster runs it on the CPU and kernels.h on a GPU, so it uses no standard library.
#pragma once

#include <float.h>   // NOLINT(modernize-deprecated-headers): a GPU has no C++ library.
#include <stdint.h>  // NOLINT(modernize-deprecated-headers)

namespace shardkeep::floats {

inline constexpr uint32_t kSign = 0x8000'0000;
inline constexpr uint32_t kInfinity = 0x7f80'0000;

constexpr uint32_t BitsOf(float number) { return __builtin_bit_cast(uint32_t, number); }
constexpr float FloatOf(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Drops the low kDropped bits, rounding to the nearest value, and to the even one in a tie.
template <int kDropped>
uint32_t Rounded(uint32_t bits) {
  return (bits + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

// A bfloat16, which is the upper half of a float.
struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float number) {
    const uint32_t wide = BitsOf(number);
    bits = static_cast<uint16_t>((wide & ~kSign) > kInfinity ? 0x7fc0 : Rounded<16>(wide));
  }
  explicit operator float() const { return FloatOf(uint32_t{bits} << 16); }

  uint16_t bits = 0;
};

// A float16: five bits of exponent, whose bias is 112 less than a float's, and ten of fraction.
struct Float16 {
  static constexpr uint32_t kRebias = 112 << 23;

  Float16() = default;
  explicit Float16(float number) {
    const uint32_t wide = BitsOf(number);
    const uint32_t size = wide & ~kSign;
    // Floats from 0.5 to 1 are as far apart as subnormal float16s, so adding 0.5 rounds a tiny
    // number correctly.
    const uint32_t tiny = BitsOf(__builtin_fabsf(number) + 0.5F) - BitsOf(0.5F);
    const uint32_t narrow = size > kInfinity          ? 0x7e00
                            : size >= BitsOf(0x1p16F) ? 0x7c00
                            : size < BitsOf(0x1p-14F) ? tiny
                                                      : Rounded<13>(size - kRebias);
    bits = static_cast<uint16_t>((wide & kSign) >> 16 | narrow);
  }
  explicit operator float() const {
    const uint32_t size = bits & 0x7fffU;
    const uint32_t tiny = BitsOf(static_cast<float>(size) * 0x1p-24F);
    const uint32_t wide = size >= 0x7c00 ? size << 13 | kInfinity
                          : size < 0x400 ? tiny
                                         : (size << 13) + kRebias;
    return FloatOf((bits & 0x8000U) << 16 | wide);
  }

  uint16_t bits = 0;
};

inline double Magnitude(double number) { return __builtin_fabs(number); }
template <typename T>
float Magnitude(T number) {
  return __builtin_fabsf(static_cast<float>(number));
}

inline bool IsFinite(double number) { return Magnitude(number) <= DBL_MAX; }
template <typename T>
bool IsFinite(T number) {
  return Magnitude(number) <= FLT_MAX;
}

// Returns whether the size of `number` is below the largest finite value of its type. Masks use
// that value to mean infinity, so its overflow is no error.
inline bool IsBelowLargest(double number) { return Magnitude(number) < DBL_MAX; }
inline bool IsBelowLargest(BFloat16 number) { return Magnitude(number) < FloatOf(0x7f7f'0000); }
template <typename T>
bool IsBelowLargest(T number) {
  return Magnitude(number) < FLT_MAX;
}

// Casts `number`, and adds 1 to `overflows` if it is too large. As in torch, a double is first
// rounded to a float.
template <typename To, typename From>
To Cast(From number, int& overflows) {
  const auto cast = static_cast<To>(static_cast<float>(number));
  overflows += static_cast<int>(IsBelowLargest(number)) & static_cast<int>(!IsFinite(cast));
  return cast;
}

// The types that Cast takes.
enum class Kind : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64 };

// Returns what `body` returns for a number of the type `kind`.
template <typename Body>
auto WithType(Kind kind, Body body) {
  if (kind == Kind::kFloat16) return body(Float16());
  if (kind == Kind::kBFloat16) return body(BFloat16());
  return kind == Kind::kFloat32 ? body(0.0F) : body(0.0);
}

}  // namespace shardkeep::floats
