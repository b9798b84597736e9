// Boxes: the rectangular parts of a tensor that every layout and file reduces to.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"

namespace shardkeep {

// A shape, a position or strides: one number for each dimension.
using Dims = absl::InlinedVector<int64_t, 4>;

inline constexpr size_t kMaxDims = 64;

// The indices from `start` up to, and not including, `stop`.
struct Range {
  int64_t start = 0;
  int64_t stop = 0;

  int64_t size() const { return stop - start; }
  bool operator==(const Range&) const = default;
};

struct Box {
  Dims offset;
  Dims shape;

  static Box Whole(const Dims& shape) { return {Dims(shape.size(), 0), shape}; }

  int64_t Volume() const;
  Range Along(size_t dim) const { return {offset[dim], offset[dim] + shape[dim]}; }
  // Whether this is a box of a tensor of that shape. Safe on unchecked numbers.
  bool FitsIn(const Dims& tensor_shape) const;

  bool operator==(const Box&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const Box& box) {
    return H::combine(std::move(state), box.offset, box.shape);
  }
};

// The rest is internal, except Chunk and ToString. This refuses negative extents, more than
// kMaxDims dimensions, and more than 2^58 elements. The other functions assume shapes that passed.
absl::Status CheckShape(const Dims& shape);

int64_t Volume(const Dims& shape);
Dims RowMajorStrides(const Dims& shape);

// Whether the elements of a box of this shape are consecutive, in row-major order.
bool IsPacked(const Dims& shape, const Dims& strides);

// The distance in elements from `origin` to `position`, in memory with these strides.
int64_t Displacement(const Dims& origin, const Dims& position, const Dims& strides);

// The common part of two boxes of one tensor, if it has any element.
std::optional<Box> Intersect(const Box& a, const Box& b);

inline int64_t CeilDiv(int64_t a, int64_t b) { return a / b + (a % b != 0 ? 1 : 0); }

// Piece `index` of `extent` indices cut into `count` pieces as torch.chunk does: each piece has
// ceil(extent / count) indices until they run out, and the rest are empty.
Range Chunk(int64_t extent, int64_t count, int64_t index);

// The boxes that hold the `elements` of `within` in row-major order: at most 2d - 1 for d
// dimensions, each a consecutive run of those elements.
std::vector<Box> FlatRangeBoxes(const Box& within, Range elements);

std::string ToString(const Dims& dims);  // [2, 3]
std::string ToString(const Box& box);    // [0:2, 4:7]

}  // namespace shardkeep
