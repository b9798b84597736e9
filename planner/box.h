// Boxes: the rectangular parts of a tensor, to which every layout and every file format reduces.
// The rest of planner/, the readers and writers in storage/ and the copying code in dcp/pipeline/
// all compute with these types.
//
// Dims, Range, Box, Chunk and ToString are public. The other functions are internal.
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

// A rectangular part of a tensor: `shape` elements in each dimension, starting at `offset`.
struct Box {
  Dims offset;
  Dims shape;

  static Box Whole(const Dims& shape) { return {Dims(shape.size(), 0), shape}; }

  // Returns the number of elements in the box.
  int64_t Volume() const;
  Range Along(size_t dim) const { return {offset[dim], offset[dim] + shape[dim]}; }
  // Returns whether the box lies inside a tensor of `tensor_shape`. Safe on unchecked numbers.
  bool FitsIn(const Dims& tensor_shape) const;

  bool operator==(const Box&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const Box& box) {
    return H::combine(std::move(state), box.offset, box.shape);
  }
};

// Returns InvalidArgument for a negative extent, more than kMaxDims dimensions, or more than 2^58
// elements. The other functions of this header assume shapes that have passed this check.
absl::Status CheckShape(const Dims& shape);

int64_t Volume(const Dims& shape);
Dims RowMajorStrides(const Dims& shape);

// Returns whether a box of `shape`, in memory with these `strides`, is contiguous in row-major
// order.
bool IsPacked(const Dims& shape, const Dims& strides);

// Returns the distance in elements from `origin` to `position`, in memory with these strides.
int64_t Displacement(const Dims& origin, const Dims& position, const Dims& strides);

// Returns the common part of two boxes of one tensor, or nullopt if they share no element.
std::optional<Box> Intersect(const Box& a, const Box& b);

inline int64_t CeilDiv(int64_t a, int64_t b) { return a / b + (a % b != 0 ? 1 : 0); }

// Cuts `extent` indices into `count` chunks as torch.chunk does, and returns chunk `index`. Each
// chunk has ceil(extent / count) indices until they run out, and the rest are empty: 5 indices in 4
// chunks are 0:2, 2:4, 4:5 and 5:5.
Range Chunk(int64_t extent, int64_t count, int64_t index);

// Returns the boxes that hold the range `elements` of the box `within`, whose elements are counted
// in row-major order. Each box is a consecutive run of those elements, and there are at most 2d - 1
// for d dimensions. Elements 2:9 of a 3 x 4 box are [0:1, 2:4], [1:2, 0:4] and [2:3, 0:1].
std::vector<Box> FlatRangeBoxes(const Box& within, Range elements);

std::string ToString(const Dims& dims);  // [2, 3]
std::string ToString(const Box& box);    // [0:2, 4:7]

}  // namespace shardkeep
