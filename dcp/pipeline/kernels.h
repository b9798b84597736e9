// The work that a GPU does for Shardkeep: copying many small runs of bytes at once, copying with
// strides and casts, and hashing. A Workbench launches these jobs, and dcp/cuda/kernels.cu is
// compiled from this code. The CPU runs the same code to hash, and to check a GPU's results.
//
// Many threads share a job. Each of the functions does the part of thread `thread` of `threads`.
// After a change to this file or to float_bits.h, run `./dev kernels`.
#pragma once

#include "float_bits.h"

namespace shardkeep::kernels {

// A copy of `size` bytes, at any addresses.
struct Run {
  const void* from = nullptr;
  void* to = nullptr;
  int64_t size = 0;
};

inline constexpr int kAxes = 4;

// A copy of elements, with any strides and at any addresses, that may also cast them.
struct Conversion {
  const void* from = nullptr;
  void* to = nullptr;
  // A word that is set to 1 if a cast overflows, or null.
  uint64_t* overflow = nullptr;
  // The strides in bytes and the lengths of the axes, innermost first. The product of the lengths
  // is below 2^31.
  int64_t from_strides[kAxes] = {};
  int64_t to_strides[kAxes] = {};
  uint32_t counts[kAxes] = {1, 1, 1, 1};
  // The size of an element that is copied as it is, or 0 for a cast between the two kinds.
  uint8_t size = 0;
  floats::Kind from_kind = floats::Kind::kFloat32;
  floats::Kind to_kind = floats::Kind::kFloat32;
};

// Some of the bytes whose hash is `*sum`. The hash is a sum over the 8-byte words and their
// positions, so the parts may be added in any order. Only the last part may end within a word.
struct HashRun {
  const void* data = nullptr;
  int64_t size = 0;
  // The position of the first word among all words.
  int64_t first_word = 0;
  uint64_t* sum = nullptr;
};

// The jobs of one launch. They travel as the kernel's argument, which may have 4 KiB.
template <typename Job>
struct Table {
  static constexpr int kJobs = 4000 / sizeof(Job);
  Job jobs[kJobs];
};

// The widest load and store of a GPU's thread.
using Wide = uint64_t __attribute__((vector_size(16)));

inline bool IsAligned(const void* address, uintptr_t size) {
  return reinterpret_cast<uintptr_t>(address) % size == 0;
}

// A GPU faults on a misaligned address, so Load and Store go byte by byte at one. Without
// `volatile`, the compiler would take the two ways for the same, and keep only the slow one.
template <typename T>
T Load(const char* from) {
  T value{};
  if (IsAligned(from, sizeof(T))) {
    __builtin_memcpy(static_cast<void*>(&value), __builtin_assume_aligned(from, sizeof(T)),
                     sizeof(T));
  } else {
    char bytes[sizeof(T)];
    for (unsigned i = 0; i < sizeof(T); ++i) bytes[i] = static_cast<const volatile char*>(from)[i];
    __builtin_memcpy(static_cast<void*>(&value), bytes, sizeof(T));
  }
  return value;
}

template <typename T>
void Store(T value, char* to) {
  if (IsAligned(to, sizeof(T))) {
    __builtin_memcpy(__builtin_assume_aligned(to, sizeof(T)), &value, sizeof(T));
  } else {
    char bytes[sizeof(T)];
    __builtin_memcpy(bytes, &value, sizeof(T));
    for (unsigned i = 0; i < sizeof(T); ++i) static_cast<volatile char*>(to)[i] = bytes[i];
  }
}

inline void Do(const Run& run, int64_t thread, int64_t threads) {
  constexpr int64_t kWide = sizeof(Wide);
  const auto* from = static_cast<const char*>(run.from);
  auto* to = static_cast<char*>(run.to);
  const int64_t bulk = run.size / kWide * kWide;
  for (int64_t at = thread * kWide; at < bulk; at += threads * kWide) {
    Store(Load<Wide>(from + at), to + at);
  }
  for (int64_t at = bulk + thread; at < run.size; at += threads) to[at] = from[at];
}

// Copies or casts one element. Returns whether its cast has overflowed.
inline bool ConvertOne(const Conversion& job, const char* from, char* to) {
  if (job.size == 1) *to = *from;
  if (job.size == 2) Store(Load<uint16_t>(from), to);
  if (job.size == 4) Store(Load<uint32_t>(from), to);
  if (job.size == 8) Store(Load<uint64_t>(from), to);
  if (job.size == 16) Store(Load<Wide>(from), to);
  if (job.size != 0) return false;
  return floats::WithType(job.from_kind, [&]<typename From>(From /*sample*/) {
    const From number = Load<From>(from);
    return floats::WithType(job.to_kind, [&]<typename To>(To /*sample*/) {
      int overflows = 0;
      Store(floats::Cast<To>(number, overflows), to);
      return overflows != 0;
    });
  });
}

inline int64_t ElementsOf(const Conversion& job) {
  return int64_t{job.counts[0]} * job.counts[1] * job.counts[2] * job.counts[3];
}

inline void Do(const Conversion& job, int64_t thread, int64_t threads) {
  for (int64_t element = thread; element < ElementsOf(job); element += threads) {
    const auto* from = static_cast<const char*>(job.from);
    auto* to = static_cast<char*>(job.to);
    auto rest = static_cast<uint32_t>(element);
    for (int axis = 0; axis < kAxes; ++axis) {
      const uint32_t index = rest % job.counts[axis];
      rest /= job.counts[axis];
      from += index * job.from_strides[axis];
      to += index * job.to_strides[axis];
    }
    if (ConvertOne(job, from, to) && job.overflow != nullptr) *job.overflow = 1;
  }
}

// Returns a word's term of a hash. At one position no two words have the same term, so a change of
// one word always changes the hash. The mixing is that of SplitMix64.
inline uint64_t TermOf(uint64_t word, int64_t position) {
  uint64_t mixed = word + static_cast<uint64_t>(position + 1) * 0x9e37'79b9'7f4a'7c15;
  mixed = (mixed ^ mixed >> 30) * 0xbf58'476d'1ce4'e5b9;
  mixed = (mixed ^ mixed >> 27) * 0x94d0'49bb'1331'11eb;
  return mixed ^ mixed >> 31;
}

inline void Do(const HashRun& run, int64_t thread, int64_t threads) {
  const auto* data = static_cast<const char*>(run.data);
  const int64_t words = run.size / 8;
  uint64_t sum = 0;
  for (int64_t word = thread; word < words; word += threads) {
    sum += TermOf(Load<uint64_t>(data + 8 * word), run.first_word + word);
  }
  if (thread == 0 && run.size % 8 != 0) {
    uint64_t last = 0;
    for (int64_t at = run.size; at-- > 8 * words;)
      last = last << 8 | static_cast<uint8_t>(data[at]);
    sum += TermOf(last, run.first_word + words);
  }
  if (sum != 0) __atomic_fetch_add(run.sum, sum, __ATOMIC_RELAXED);
}

}  // namespace shardkeep::kernels
