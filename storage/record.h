// Where a piece lies in a file.
#pragma once

#include <cstdint>

#include "shardkeep/planner/box.h"

namespace shardkeep {

struct Record {
  int entry = 0;
  // 0, except in a per-rank entry: there 0 is the catalog of its subtree, and k + 1 is leaf k.
  int part = 0;
  // Without dimensions for plain values and for the parts of a per-rank entry.
  Box box;
  // In bytes.
  int64_t size = 0;
  int64_t offset = 0;
};

}  // namespace shardkeep
