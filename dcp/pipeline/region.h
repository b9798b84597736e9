// Regions, which describe tensors in memory, and copies between them and the row-major pieces of
// files. FlatState describes each tensor as regions, and Copier calls the copy functions.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shardkeep/dcp/array.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/planner/box.h"

namespace shardkeep {

// A box of a global tensor, and where its elements lie in memory. Does not own the memory.
struct Region {
  Box box;
  // The address of the box's first element.
  std::byte* data = nullptr;
  DType dtype = DType::kUInt8;
  // The stride of each dimension, in elements.
  Dims strides;
  // The GPU that holds the elements, or null for host memory.
  Device* device = nullptr;
  // Whether the region lies in a Buffer, which is pinned if a GPU is involved.
  bool buffered = false;
  // Whether the caller may free the GPU's memory while the region is read, as under a deferred
  // save.
  bool may_vanish = false;

  // Returns a region of host memory whose elements lie at `data` in row-major order.
  static Region Packed(Box box, std::byte* data, DType dtype);
  // Returns a row-major region at `data`, which lies in a Buffer, on `device` if that is not null.
  static Region InBuffer(Box box, std::byte* data, DType dtype, Device* device = nullptr);

  // Returns the address of the element at `position`, in the coordinates of the global tensor.
  std::byte* At(const Dims& position) const;
  // Returns the region for `part`, a box that lies within this region's box.
  Region Part(const Box& part) const {
    return {part, At(part.offset), dtype, strides, device, buffered, may_vanish};
  }
  int64_t bytes() const { return box.Volume() * SizeOf(dtype); }
  bool operator==(const Region&) const = default;
};

// Returns how many elements of memory a non-empty box of this shape spans, from its first to its
// last.
int64_t Reach(const Dims& shape, const Dims& strides);

// One dimension of a copy: its length, and its strides in the source and the target, in bytes.
struct Axis {
  int64_t count = 1;
  int64_t from = 0;
  int64_t to = 0;
};
using Axes = absl::InlinedVector<Axis, 4>;

// Returns the axes of a copy of `shape`, innermost first. Dimensions of size 1 are left out, and
// neighbours are joined where both regions allow it, so a copy between packed regions has one axis.
// There is always at least one axis.
Axes JoinAxes(const Dims& shape, const Region& from, const Region& to);

// The functions below are for host memory only. Copier in copier.h does the same for any memory.

// Copies `box`, which lies in both regions. `caster` is needed only if their dtypes differ.
void CopyBox(const Box& box, const Region& from, const Region& to, const Caster* caster = nullptr);

// Copies `elements`, a range of the elements of `piece` in row-major order, to `out`. `from` must
// contain the piece.
void Pack(const Region& from, const Box& piece, Range elements, std::byte* out,
          Reuse reuse = Reuse::kSoon);

// The reverse of Pack. `in` holds `elements`, a range of the elements of `piece` in row-major
// order, as `dtype`. Copies those that lie in `to`, casting them if `to` has another dtype.
void Unpack(const std::byte* in, DType dtype, const Box& piece, Range elements, const Region& to,
            const Caster* caster);

}  // namespace shardkeep
