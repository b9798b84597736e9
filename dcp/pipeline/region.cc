#include "shardkeep/dcp/pipeline/region.h"

#include <algorithm>
#include <cstring>
#include <vector>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace shardkeep {
namespace {

// How many elements are cast at a time: too few for LibTorch to start threads of its own.
constexpr int64_t kCastElements = 16 << 10;

template <int64_t kSize>
void CopyRow(const Axis& axis, const std::byte* from, std::byte* to) {
  if (axis.from == kSize && axis.to == kSize) {
    std::memcpy(to, from, axis.count * kSize);
    return;
  }
  for (int64_t i = 0; i < axis.count; ++i)
    std::memcpy(to + i * axis.to, from + i * axis.from, kSize);
}

template <int64_t kSize>
void CopyAxes(const Axes& axes, size_t level, const std::byte* from, std::byte* to) {
  const Axis& axis = axes[level];
  if (level == 0) return CopyRow<kSize>(axis, from, to);
  for (int64_t i = 0; i < axis.count; ++i) {
    CopyAxes<kSize>(axes, level - 1, from + i * axis.from, to + i * axis.to);
  }
}

// A memcpy into memory that is not about to be read. Its stores bypass the CPU's cache, which saves
// fetching each line only to overwrite it. memcpy does that only for copies far larger than a
// window.
void StreamCopy(std::byte* to, const std::byte* from, int64_t size) {
#ifdef __SSE2__
  constexpr int64_t kLine = 64;
  constexpr int64_t kLookAhead = 4 << 10;
  constexpr int64_t kSmallestStream = 32 << 10;
  if (size >= kSmallestStream) {
    int64_t done = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLine);
    std::memcpy(to, from, done);
    for (; done + kLine <= size; done += kLine) {
      const auto* source = reinterpret_cast<const __m128i*>(from + done);
      auto* target = reinterpret_cast<__m128i*>(to + done);
      __builtin_prefetch(from + std::min(done + kLookAhead, size - 1), 0, 2);
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
    _mm_sfence();
    std::memcpy(to + done, from + done, size - done);
    return;
  }
#endif
  std::memcpy(to, from, size);
}

// Casts `box` a slab at a time: packs the slab, converts it, and unpacks it into `to`. The caster
// sees only aligned, packed memory.
void CastBox(const Box& box, const Region& from, const Region& to, const Caster& caster) {
  const int64_t total = box.Volume();
  const int64_t most = std::min(total, kCastElements);
  std::vector<std::byte> before(most * SizeOf(from.dtype));
  std::vector<std::byte> after(most * SizeOf(to.dtype));
  for (int64_t start = 0; start < total; start += most) {
    const Range slab{start, std::min(total, start + most)};
    Pack(from, box, slab, before.data());
    caster.Cast(before.data(), from.dtype, after.data(), to.dtype, slab.size());
    Unpack(after.data(), to.dtype, box, slab, to, nullptr);
  }
}

}  // namespace

Region Region::Packed(Box box, std::byte* data, DType dtype) {
  Dims strides = RowMajorStrides(box.shape);
  return {std::move(box), data, dtype, std::move(strides)};
}

Region Region::InBuffer(Box box, std::byte* data, DType dtype, Device* device) {
  Dims strides = RowMajorStrides(box.shape);
  return {std::move(box), data, dtype, std::move(strides), device, true};
}

std::byte* Region::At(const Dims& position) const {
  return data + Displacement(box.offset, position, strides) * SizeOf(dtype);
}

int64_t Reach(const Dims& shape, const Dims& strides) {
  int64_t reach = 1;
  for (size_t d = 0; d < shape.size(); ++d) reach += (shape[d] - 1) * strides[d];
  return reach;
}

Axes JoinAxes(const Dims& shape, const Region& from, const Region& to) {
  const int64_t size = SizeOf(from.dtype);
  Axes axes = {{1, size, size}};
  for (size_t d = shape.size(); d-- > 0;) {
    if (shape[d] == 1) continue;
    const Axis axis{shape[d], from.strides[d] * size, to.strides[d] * size};
    Axis& inner = axes.back();
    if (inner.count == 1) {
      inner = axis;
    } else if (axis.from == inner.from * inner.count && axis.to == inner.to * inner.count) {
      inner.count *= axis.count;
    } else {
      axes.push_back(axis);
    }
  }
  return axes;
}

void CopyBox(const Box& box, const Region& from, const Region& to, const Caster* caster) {
  if (from.dtype != to.dtype) return CastBox(box, from, to, *caster);
  const Axes axes = JoinAxes(box.shape, from, to);
  const int64_t size = SizeOf(from.dtype);
  const auto copy = size == 1   ? CopyAxes<1>
                    : size == 2 ? CopyAxes<2>
                    : size == 4 ? CopyAxes<4>
                    : size == 8 ? CopyAxes<8>
                                : CopyAxes<16>;
  copy(axes, axes.size() - 1, from.At(box.offset), to.At(box.offset));
}

void Pack(const Region& from, const Box& piece, Range elements, std::byte* out, Reuse reuse) {
  const int64_t size = SizeOf(from.dtype);
  if (IsPacked(piece.shape, from.strides)) {
    const std::byte* first = from.At(piece.offset) + elements.start * size;
    if (reuse == Reuse::kLater) return StreamCopy(out, first, elements.size() * size);
    std::memcpy(out, first, elements.size() * size);
    return;
  }
  for (const Box& run : FlatRangeBoxes(piece, elements)) {
    CopyBox(run, from, Region::Packed(run, out, from.dtype));
    out += run.Volume() * size;
  }
}

void Unpack(const std::byte* in, DType dtype, const Box& piece, Range elements, const Region& to,
            const Caster* caster) {
  if (dtype == to.dtype && piece == to.box && IsPacked(piece.shape, to.strides)) {
    StreamCopy(to.data + elements.start * SizeOf(dtype), in, elements.size() * SizeOf(dtype));
    return;
  }
  for (const Box& run : FlatRangeBoxes(piece, elements)) {
    if (const std::optional<Box> wanted = Intersect(run, to.box)) {
      CopyBox(*wanted, Region::Packed(run, const_cast<std::byte*>(in), dtype), to, caster);
    }
    in += run.Volume() * SizeOf(dtype);
  }
}

}  // namespace shardkeep
