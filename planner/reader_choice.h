// Who reads what in a load whose ranks can pass data to each other.
#pragma once

#include <cstdint>
#include <vector>

#include "shardkeep/planner/description.h"

namespace shardkeep {

// For each of `cells` equal parts of a checkpoint, the rank that reads it, or -1 if none wants it.
// A reader is always one of the ranks that want the cell, and the work is spread evenly over them.
std::vector<int64_t> ChooseReaders(const Grouped<std::vector<Range>>& wanted, int64_t cells);

// The size of a load, in bytes.
struct Demand {
  // What the ranks would read between them if each read its own part.
  int64_t direct = 0;
  // What they want, with each byte counted once.
  int64_t distinct = 0;
  int machines = 1;
};

// Whether reading each block once, and sending it on, is likely to beat direct reads.
bool ExchangePays(const Demand& demand);

}  // namespace shardkeep
