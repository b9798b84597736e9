// Arithmetic on the elements of any dtype, as they lie in a file. StatsOf and Diff call these
// functions. The elements may have any alignment.
#pragma once

#include <cstddef>
#include <span>

#include "shardkeep/dcp/tools.h"
#include "shardkeep/planner/dtype.h"

namespace shardkeep {

// Returns whether the elements of `dtype` stand for numbers, as those of bits8 do not.
bool HasNumbers(DType dtype);
// Returns whether Measure takes the two types together.
bool CanMeasure(DType first, DType second);

Stats Summarize(DType dtype, std::span<const std::byte> elements);

// The sums from which a Distance is made.
struct Gap {
  double largest = 0;
  // The sums of the squares of the differences, and of the first tensor's finite numbers.
  double squares = 0;
  double own_squares = 0;

  void Add(const Gap& other);
  Distance ToDistance() const;
};

// Returns the gap between `count` elements at `first` and as many at `second`.
Gap Measure(DType first_type, const std::byte* first, DType second_type, const std::byte* second,
            int64_t count);

}  // namespace shardkeep
