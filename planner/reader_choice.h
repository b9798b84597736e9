// Decides who reads what in a load whose ranks can pass data to each other. dcp/load/load_mode.cc
// asks whether an exchange pays, and dcp/exchange/file_supply.cc has the readers chosen.
#pragma once

#include <cstdint>
#include <vector>

#include "shardkeep/planner/description.h"

namespace shardkeep {

// Which rank reads each cell, which is one of the equal parts of a checkpoint. The cells from
// starts[i] up to the next start are read by ranks[i], or by no rank if that is -1.
struct Readers {
  // Returns the reader of `cell`, or -1.
  int Of(int64_t cell) const;

  std::vector<int64_t> starts;
  std::vector<int> ranks;
};

// Chooses the readers. `wanted` has each rank's ranges of cell numbers, which do not overlap. A
// reader is always one of the ranks that want the cell, and the work is spread evenly over them.
// The time and the result grow with the ranks and the ranges, and not with the cells.
Readers ChooseReaders(const Grouped<std::vector<Range>>& wanted);

// Returns whether reading each block once, and sending it on, is likely to beat direct reads.
// `uncached` is the sum over the ranks of the bytes that each would read and does not have in its
// page cache. `distinct` is the number of bytes that the ranks want, with each byte counted once.
bool ExchangePays(int64_t uncached, int64_t distinct);

}  // namespace shardkeep
