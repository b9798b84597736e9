#include "shardkeep/dcp/pipeline/float_caster.h"

#include <bit>
#include <cmath>
#include <limits>

namespace shardkeep {
namespace {

constexpr uint32_t kSign = 0x8000'0000;
constexpr uint32_t kInfinity = 0x7f80'0000;

// Drops the low kDropped bits, rounding to the nearest value, and to the even one in a tie.
template <int kDropped>
uint32_t Rounded(uint32_t bits) {
  return (bits + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

// A bfloat16, which is the upper half of a float.
struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float number) {
    const auto wide = std::bit_cast<uint32_t>(number);
    bits = static_cast<uint16_t>((wide & ~kSign) > kInfinity ? 0x7fc0 : Rounded<16>(wide));
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits = 0;
};

// A float16: five bits of exponent, whose bias is 112 less than a float's, and ten of fraction.
struct Float16 {
  static constexpr uint32_t kRebias = 112 << 23;

  Float16() = default;
  explicit Float16(float number) {
    const auto wide = std::bit_cast<uint32_t>(number);
    const uint32_t size = wide & ~kSign;
    // Floats from 0.5 to 1 are as far apart as subnormal float16s, so adding 0.5 rounds a tiny
    // number correctly.
    const uint32_t tiny =
        std::bit_cast<uint32_t>(std::fabs(number) + 0.5F) - std::bit_cast<uint32_t>(0.5F);
    const uint32_t narrow = size > kInfinity                           ? 0x7e00
                            : size >= std::bit_cast<uint32_t>(0x1p16F) ? 0x7c00
                            : size < std::bit_cast<uint32_t>(0x1p-14F)
                                ? tiny
                                : Rounded<13>(size - kRebias);
    bits = static_cast<uint16_t>((wide & kSign) >> 16 | narrow);
  }
  explicit operator float() const {
    const uint32_t size = bits & 0x7fffU;
    const auto tiny = std::bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24F);
    const uint32_t wide = size >= 0x7c00 ? size << 13 | kInfinity
                          : size < 0x400 ? tiny
                                         : (size << 13) + kRebias;
    return std::bit_cast<float>((bits & 0x8000U) << 16 | wide);
  }

  uint16_t bits = 0;
};

// Returns the absolute value of `number`, as a double if `number` is one and else as a float.
template <typename T>
auto Magnitude(T number) {
  return std::fabs(
      static_cast<std::conditional_t<std::is_same_v<T, double>, double, float>>(number));
}

template <typename T>
bool IsFinite(T number) {
  return Magnitude(number) <= std::numeric_limits<decltype(Magnitude(number))>::max();
}

// Returns whether the size of `number` is below the largest finite value of its type. Masks use
// that value to mean infinity, so its overflow is no error.
template <typename T>
bool IsBelowLargest(T number) {
  if constexpr (std::is_same_v<T, BFloat16>) return Magnitude(number) < kLargestBFloat16;
  return Magnitude(number) < std::numeric_limits<decltype(Magnitude(number))>::max();
}

// Casts `count` elements, and returns how many overflowed. As in torch, a double is first rounded
// to a float.
template <typename From, typename To>
int64_t Convert(const std::byte* __restrict from, std::byte* __restrict to, int64_t count) {
  int overflows = 0;
  for (int64_t i = 0; i < count; ++i) {
    const From before = reinterpret_cast<const From*>(from)[i];
    const auto after = static_cast<To>(static_cast<float>(before));
    overflows += static_cast<int>(IsBelowLargest(before)) & static_cast<int>(!IsFinite(after));
    reinterpret_cast<To*>(to)[i] = after;
  }
  return overflows;
}

template <typename Body>
int64_t WithType(DType dtype, Body body) {
  if (dtype == DType::kFloat16) return body(Float16());
  if (dtype == DType::kBFloat16) return body(BFloat16());
  return dtype == DType::kFloat32 ? body(0.0F) : body(0.0);
}

}  // namespace

bool FloatCaster::Cast(const std::byte* from, DType from_type, std::byte* to, DType to_type,
                       int64_t count) const {
  const int64_t overflows = WithType(from_type, [&]<typename From>(From /*sample*/) {
    return WithType(to_type,
                    [&]<typename To>(To /*sample*/) { return Convert<From, To>(from, to, count); });
  });
  return overflows == 0;
}

}  // namespace shardkeep
