#include "shardkeep/planner/box.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shardkeep {

int64_t Box::Volume() const { return shardkeep::Volume(shape); }

bool Box::FitsIn(const Dims& tensor_shape) const {
  if (offset.size() != tensor_shape.size() || shape.size() != tensor_shape.size()) return false;
  for (size_t d = 0; d < shape.size(); ++d) {
    if (offset[d] < 0 || shape[d] < 0 || offset[d] > tensor_shape[d] ||
        shape[d] > tensor_shape[d] - offset[d]) {
      return false;
    }
  }
  return true;
}

absl::Status CheckShape(const Dims& shape) {
  if (shape.size() > kMaxDims) {
    return absl::InvalidArgumentError(
        absl::StrCat("a shape has ", shape.size(), " dimensions; the limit is ", kMaxDims));
  }
  // 2^58 elements leave room for 16 bytes each. An empty dimension counts as 1, so that the strides
  // fit in 64 bits too.
  int64_t room = int64_t{1} << 58;
  for (const int64_t extent : shape) {
    if (extent < 0 || extent > room) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the shape ", ToString(shape), extent < 0 ? " has a negative extent" : " is too large"));
    }
    room /= std::max<int64_t>(extent, 1);
  }
  return absl::OkStatus();
}

int64_t Volume(const Dims& shape) {
  int64_t volume = 1;
  for (const int64_t extent : shape) volume *= extent;
  return volume;
}

Dims RowMajorStrides(const Dims& shape) {
  Dims strides(shape.size(), 1);
  for (size_t d = shape.size(); d > 1; --d) strides[d - 2] = strides[d - 1] * shape[d - 1];
  return strides;
}

bool IsPacked(const Dims& shape, const Dims& strides) {
  int64_t expected = 1;
  for (size_t d = shape.size(); d-- > 0;) {
    if (shape[d] != 1 && strides[d] != expected) return false;
    expected *= shape[d];
  }
  return true;
}

int64_t Displacement(const Dims& origin, const Dims& position, const Dims& strides) {
  int64_t distance = 0;
  for (size_t d = 0; d < strides.size(); ++d) distance += (position[d] - origin[d]) * strides[d];
  return distance;
}

std::optional<Box> Intersect(const Box& a, const Box& b) {
  Box common = a;
  for (size_t d = 0; d < a.shape.size(); ++d) {
    common.offset[d] = std::max(a.offset[d], b.offset[d]);
    common.shape[d] = std::min(a.Along(d).stop, b.Along(d).stop) - common.offset[d];
    if (common.shape[d] <= 0) return std::nullopt;
  }
  return common;
}

Range Chunk(int64_t extent, int64_t count, int64_t index) {
  const int64_t size = CeilDiv(extent, count);
  return {std::min(extent, index * size), std::min(extent, (index + 1) * size)};
}

std::vector<Box> FlatRangeBoxes(const Box& within, Range elements) {
  if (elements.size() <= 0) return {};
  if (elements.size() == within.Volume()) return {within};
  const Dims strides = RowMajorStrides(within.shape);
  std::vector<Box> boxes;
  for (int64_t at = elements.start; at < elements.stop; at += boxes.back().Volume()) {
    // Fix the leading dimensions until whole slices of one start here and fit in what is left.
    Box& box = boxes.emplace_back(within);
    for (size_t d = 0;; ++d) {
      const int64_t index = at / strides[d] % within.shape[d];
      const int64_t slices = at % strides[d] == 0 ? (elements.stop - at) / strides[d] : 0;
      box.offset[d] += index;
      box.shape[d] = std::clamp<int64_t>(slices, 1, within.shape[d] - index);
      if (slices > 0) break;
    }
  }
  return boxes;
}

std::string ToString(const Dims& dims) { return absl::StrCat("[", absl::StrJoin(dims, ", "), "]"); }

std::string ToString(const Box& box) {
  std::string text = "[";
  for (size_t d = 0; d < box.shape.size(); ++d) {
    absl::StrAppend(&text, d == 0 ? "" : ", ", box.Along(d).start, ":", box.Along(d).stop);
  }
  return text + "]";
}

}  // namespace shardkeep
