// Copying between tensors in memory and the row-major pieces of files.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shardkeep/dcp/array.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/planner/box.h"

namespace shardkeep {

// A box of a global tensor in memory.
struct Region {
  Box box;
  // The box's first element.
  std::byte* data = nullptr;
  DType dtype = DType::kUInt8;
  // In elements.
  Dims strides;
  // Null for host memory.
  Device* device = nullptr;
  // Whether it lies in a Buffer, which is pinned if a GPU is involved.
  bool buffered = false;

  // A region whose elements are in row-major order.
  static Region Packed(Box box, std::byte* data, DType dtype);
  static Region InBuffer(Box box, std::byte* data, DType dtype, Device* device = nullptr);

  std::byte* At(const Dims& position) const;
  // The region of a box that lies in this one.
  Region Part(const Box& part) const {
    return {part, At(part.offset), dtype, strides, device, buffered};
  }
  int64_t bytes() const { return box.Volume() * SizeOf(dtype); }
  bool operator==(const Region&) const = default;
};

// How many elements of memory a non-empty box of this shape spans, from its first to its last.
int64_t Reach(const Dims& shape, const Dims& strides);

// A dimension of a copy. Strides are in bytes.
struct Axis {
  int64_t count = 1;
  int64_t from = 0;
  int64_t to = 0;
};
using Axes = absl::InlinedVector<Axis, 4>;

// Innermost first, without the dimensions of size 1, and with neighbours joined where they can be.
Axes JoinAxes(const Dims& shape, const Region& from, const Region& to);

// The rest is for host memory. A Copier does the same for any memory.

// Copies `box`, which lies in both regions. `caster` is needed only if their dtypes differ.
void CopyBox(const Box& box, const Region& from, const Region& to, const Caster* caster = nullptr);

// Writes these `elements` of `piece`, in row-major order, to `out`. `from` contains the piece.
void Pack(const Region& from, const Box& piece, Range elements, std::byte* out,
          Reuse reuse = Reuse::kSoon);

// The reverse: `in` has these `elements` of `piece`, and those that lie in `to` are copied there.
void Unpack(const std::byte* in, DType dtype, const Box& piece, Range elements, const Region& to,
            const Caster* caster);

}  // namespace shardkeep
