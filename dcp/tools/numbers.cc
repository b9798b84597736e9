#include "shardkeep/dcp/tools/numbers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "shardkeep/dcp/pipeline/float_bits.h"

namespace shardkeep {
namespace {

using floats::BFloat16;
using floats::Float16;

// Elements are decoded this many at a time, each into at most two numbers.
constexpr int64_t kDecoded = 1024;
using Decoded = std::array<double, 2 * kDecoded>;

// Returns element `i` of an array of T, as a float if that loses nothing and otherwise as a double.
template <typename T>
[[gnu::always_inline]] inline auto NumberAt(const std::byte* data, int64_t i) {
  T element;
  std::memcpy(static_cast<void*>(&element), data + i * sizeof(T), sizeof(T));
  return static_cast<std::conditional_t<sizeof(T) <= 2 || std::is_same_v<T, float>, float, double>>(
      element);
}

// Returns the value of a small float with a sign and subnormal numbers, and nothing special.
double SmallFloat(int bits, int exponent_bits, int fraction_bits, int bias) {
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const int exponent = bits >> fraction_bits & ((1 << exponent_bits) - 1);
  const double size = std::ldexp(exponent == 0 ? fraction : fraction + (1 << fraction_bits),
                                 std::max(exponent, 1) - bias - fraction_bits);
  return (bits >> (exponent_bits + fraction_bits) & 1) != 0 ? -size : size;
}

// Returns number `which` of the element `bits` of a one-byte type. Only float4 has a second number.
double NumberOfByte(DType dtype, int bits, int which) {
  switch (dtype) {
    case DType::kBool:
      return bits != 0 ? 1 : 0;
    case DType::kFloat8E4M3Fn:
      return (bits & 0x7f) == 0x7f ? NAN : SmallFloat(bits, 4, 3, 7);
    case DType::kFloat8E4M3FnUz:
      return bits == 0x80 ? NAN : SmallFloat(bits, 4, 3, 8);
    case DType::kFloat8E5M2: {
      Float16 wide;
      wide.bits = static_cast<uint16_t>(bits << 8);
      return static_cast<float>(wide);
    }
    case DType::kFloat8E5M2FnUz:
      return bits == 0x80 ? NAN : SmallFloat(bits, 5, 2, 16);
    case DType::kFloat8E8M0FnU:
      return bits == 0xff ? NAN : std::ldexp(1, bits - 127);
    case DType::kFloat4E2M1FnX2:
      return SmallFloat(bits >> (4 * which) & 0xf, 2, 1, 1);
    default:
      return dtype == DType::kInt8 || dtype >= DType::kInt1 ? static_cast<int8_t>(bits) : bits;
  }
}

bool IsPair(DType dtype) { return dtype >= DType::kComplex32 && dtype <= DType::kComplex128; }

int64_t NumbersIn(DType dtype) { return IsPair(dtype) || dtype == DType::kFloat4E2M1FnX2 ? 2 : 1; }

void DecodeBytes(DType dtype, const std::byte* data, int64_t count, Decoded& out) {
  using Table = std::array<std::array<double, 2>, 256>;
  static const auto& tables = *[] {
    auto* all = new std::array<Table, kDTypeCount>;
    for (int type = 0; type < kDTypeCount; ++type) {
      for (int bits = 0; bits < 256; ++bits) {
        for (const int which : {0, 1})
          (*all)[type][bits][which] = NumberOfByte(static_cast<DType>(type), bits, which);
      }
    }
    return all;
  }();
  const int64_t each = NumbersIn(dtype);
  const Table& table = tables[static_cast<int>(dtype)];
  for (int64_t i = 0; i < count; ++i) {
    std::copy_n(table[std::to_integer<int>(data[i])].begin(), each, out.begin() + i * each);
  }
}

// Puts the numbers of `count` elements into `out`. A complex element has two.
void Decode(DType dtype, const std::byte* data, int64_t count, Decoded& out) {
  const auto as = [&]<typename T>(T /*example*/) {
    const int64_t numbers = count * NumbersIn(dtype);
    for (int64_t i = 0; i < numbers; ++i) out[i] = NumberAt<T>(data, i);
  };
  switch (dtype) {
    case DType::kUInt16:
      return as(uint16_t{});
    case DType::kUInt32:
      return as(uint32_t{});
    case DType::kUInt64:
      return as(uint64_t{});
    case DType::kInt16:
      return as(int16_t{});
    case DType::kInt32:
      return as(int32_t{});
    case DType::kInt64:
      return as(int64_t{});
    case DType::kFloat16:
    case DType::kComplex32:
      return as(Float16());
    case DType::kBFloat16:
    case DType::kBComplex32:
      return as(BFloat16());
    case DType::kFloat32:
    case DType::kComplex64:
      return as(float{});
    case DType::kFloat64:
    case DType::kComplex128:
      return as(double{});
    default:
      return DecodeBytes(dtype, data, count, out);
  }
}

template <typename T>
Stats SummarizeEach(const std::byte* data, int64_t count) {
  Stats stats;
  for (int64_t i = 0; i < count; ++i) {
    const double number = NumberAt<T>(data, i);
    if (std::isfinite(number)) {
      stats.Add({1, 0, 0, number, number, number, number * number});
    } else {
      ++(std::isnan(number) ? stats.nans : stats.infs);
    }
  }
  return stats;
}

// Works in lanes, which the compiler turns into vectors. A NaN or an infinity shows in the sum, and
// the numbers are then looked at one by one.
template <typename T>
[[gnu::always_inline]] inline Stats SummarizeInLanes(const std::byte* data, int64_t count) {
  using Number = decltype(NumberAt<T>(data, 0));
  constexpr int64_t kLanes = 16;
  std::array<double, kLanes> sums{};
  std::array<double, kLanes> squares{};
  std::array<Number, kLanes> least;
  std::array<Number, kLanes> most;
  least.fill(INFINITY);
  most.fill(-INFINITY);
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) {
#pragma omp simd
    for (int64_t lane = 0; lane < kLanes; ++lane) {
      const Number number = NumberAt<T>(data, i + lane);
      least[lane] = least[lane] < number ? least[lane] : number;
      most[lane] = most[lane] > number ? most[lane] : number;
      sums[lane] += number;
      squares[lane] += double{number} * number;
    }
  }
  Stats stats;
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    stats.Add({whole / kLanes, 0, 0, least[lane], most[lane], sums[lane], squares[lane]});
  }
  if (!std::isfinite(stats.sum)) return SummarizeEach<T>(data, count);
  stats.Add(SummarizeEach<T>(data + whole * sizeof(T), count - whole));
  return stats;
}

#ifdef __x86_64__
template <typename T>
[[gnu::target("avx2,fma")]] Stats SummarizeWithAvx2(const std::byte* data, int64_t count) {
  return SummarizeInLanes<T>(data, count);
}
#endif

template <typename T>
Stats SummarizeAs(std::span<const std::byte> elements) {
  const int64_t count = std::ssize(elements) / int64_t{sizeof(T)};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return SummarizeWithAvx2<T>(elements.data(), count);
#endif
  return SummarizeInLanes<T>(elements.data(), count);
}

double MagnitudeOf(double real, double imaginary) {
  return std::isnan(real) || std::isnan(imaginary) ? NAN : std::hypot(real, imaginary);
}

// Returns |a - b|, for which two NaNs are equal, and a NaN is infinitely far from anything else.
double Apart(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isnan(a) || std::isnan(b) ? INFINITY : std::abs(a - b);
}

// Returns |a - b| of element `i`. Subtracts before it rounds, since a double cannot hold every T.
template <typename T>
double ExactlyApart(const std::byte* first, const std::byte* second, int64_t i) {
  T a;
  T b;
  std::memcpy(&a, first + i * sizeof(T), sizeof(T));
  std::memcpy(&b, second + i * sizeof(T), sizeof(T));
  return static_cast<double>(static_cast<uint64_t>(std::max(a, b)) -
                             static_cast<uint64_t>(std::min(a, b)));
}

}  // namespace

void Stats::Add(const Stats& other) {
  finite += other.finite;
  nans += other.nans;
  infs += other.infs;
  min = std::min(min, other.min);
  max = std::max(max, other.max);
  sum += other.sum;
  sum_of_squares += other.sum_of_squares;
}

bool HasNumbers(DType dtype) { return dtype < DType::kBits1x8 || dtype > DType::kBits16; }

bool CanMeasure(DType first, DType second) {
  return HasNumbers(first) && HasNumbers(second) && IsPair(first) == IsPair(second) &&
         NumbersIn(first) == NumbersIn(second);
}

Stats Summarize(DType dtype, std::span<const std::byte> elements) {
  if (dtype == DType::kFloat32) return SummarizeAs<float>(elements);
  if (dtype == DType::kBFloat16) return SummarizeAs<BFloat16>(elements);
  if (dtype == DType::kFloat16) return SummarizeAs<Float16>(elements);
  Stats stats;
  Decoded numbers;
  const int64_t size = SizeOf(dtype);
  for (int64_t start = 0; start * size < std::ssize(elements); start += kDecoded) {
    const int64_t count = std::min(kDecoded, std::ssize(elements) / size - start);
    Decode(dtype, elements.data() + start * size, count, numbers);
    for (int64_t i = 0; IsPair(dtype) && i < count; ++i)
      numbers[i] = MagnitudeOf(numbers[2 * i], numbers[2 * i + 1]);
    const int64_t made = IsPair(dtype) ? count : count * NumbersIn(dtype);
    stats.Add(SummarizeAs<double>(std::as_bytes(std::span(numbers).first(made))));
  }
  return stats;
}

void Gap::Add(const Gap& other) {
  largest = std::max(largest, other.largest);
  squares += other.squares;
  own_squares += other.own_squares;
}

Distance Gap::ToDistance() const {
  if (squares == 0 || std::isinf(squares)) return {largest, squares};
  return {largest, std::sqrt(squares) / std::sqrt(own_squares)};
}

Gap Measure(DType first_type, const std::byte* first, DType second_type, const std::byte* second,
            int64_t count) {
  const std::span own(first, count * SizeOf(first_type));
  Gap gap{.own_squares = Summarize(first_type, own).sum_of_squares};
  if (first_type == second_type && std::memcmp(first, second, own.size()) == 0) return gap;
  if (first_type == second_type && (first_type == DType::kInt64 || first_type == DType::kUInt64)) {
    const auto apart_at =
        first_type == DType::kInt64 ? ExactlyApart<int64_t> : ExactlyApart<uint64_t>;
    for (int64_t i = 0; i < count; ++i) {
      const double apart = apart_at(first, second, i);
      gap.Add({apart, apart * apart});
    }
    return gap;
  }
  Decoded a;
  Decoded b;
  const bool is_pair = IsPair(first_type);
  for (int64_t start = 0; start < count; start += kDecoded) {
    const int64_t some = std::min(kDecoded, count - start);
    Decode(first_type, first + start * SizeOf(first_type), some, a);
    Decode(second_type, second + start * SizeOf(second_type), some, b);
    const int64_t numbers = some * NumbersIn(first_type);
    for (int64_t i = 0; i < numbers; i += is_pair ? 2 : 1) {
      double apart = Apart(a[i], b[i]);
      if (is_pair) apart = std::hypot(apart, Apart(a[i + 1], b[i + 1]));
      gap.Add({apart, apart * apart});
    }
  }
  return gap;
}

}  // namespace shardkeep
