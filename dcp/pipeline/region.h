// Copying between tensors in memory and the row-major pieces of files.
#pragma once

#include <cstddef>
#include <cstdint>

#include "shardkeep/dcp/array.h"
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

  // A region whose elements are in row-major order.
  static Region Packed(Box box, std::byte* data, DType dtype);

  std::byte* At(const Dims& position) const;
  bool operator==(const Region&) const = default;
};

// Whether the elements of a box of this shape are consecutive, in row-major order.
bool IsPacked(const Dims& shape, const Dims& strides);

// Copies `box`, which lies in both regions. `backend` is needed only if their dtypes differ.
void CopyBox(const Box& box, const Region& from, const Region& to,
             const Backend* backend = nullptr);

// Writes these `elements` of `piece`, in row-major order, to `out`. `from` contains the piece.
void Gather(const Region& from, const Box& piece, Range elements, std::byte* out);

// The reverse: `in` has these `elements` of `piece`, and those that lie in `to` are copied there.
void Scatter(const std::byte* in, DType dtype, const Box& piece, Range elements, const Region& to,
             const Backend* backend);

}  // namespace shardkeep
