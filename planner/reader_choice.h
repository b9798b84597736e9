// Who reads what in a load whose ranks can pass data to each other.
#pragma once

#include <cstdint>
#include <vector>

#include "shardkeep/planner/description.h"

namespace shardkeep {

// For each of `cells` equal parts of a checkpoint, the rank that reads it, or -1 if none wants it.
// A reader is always one of the ranks that want the cell, and the work is spread evenly over them.
std::vector<int64_t> ChooseReaders(const Grouped<std::vector<Range>>& wanted, int64_t cells);

// Whether reading each block once, and sending it on, is likely to beat direct reads. `uncached` is
// the sum over the ranks of the bytes that each would read and does not have in its page cache.
// `distinct` is what they want, with each byte counted once.
bool ExchangePays(int64_t uncached, int64_t distinct);

}  // namespace shardkeep
