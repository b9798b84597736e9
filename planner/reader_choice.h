// Decides who reads what in a load whose ranks can pass data to each other. dcp/load/load_mode.cc
// asks whether an exchange pays, and dcp/exchange/file_supply.cc has the readers chosen.
#pragma once

#include <cstdint>
#include <vector>

#include "shardkeep/planner/description.h"

namespace shardkeep {

// Returns, for each of a checkpoint's `cells` equal parts, the rank that reads it, or -1 if no rank
// wants it. `wanted` has each rank's ranges of cell numbers. A reader is always one of the ranks
// that want the cell, and the work is spread evenly over them.
std::vector<int64_t> ChooseReaders(const Grouped<std::vector<Range>>& wanted, int64_t cells);

// Returns whether reading each block once, and sending it on, is likely to beat direct reads.
// `uncached` is the sum over the ranks of the bytes that each would read and does not have in its
// page cache. `distinct` is the number of bytes that the ranks want, with each byte counted once.
bool ExchangePays(int64_t uncached, int64_t distinct);

}  // namespace shardkeep
