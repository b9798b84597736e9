// Laying a saved catalog out for another number of ranks.
#pragma once

#include "shardkeep/planner/catalog.h"

namespace shardkeep {

// The same entries, in the same order, written by `world_size` ranks. Tensors that were sharded are
// cut along the same dimension; with `shard_all`, the others are cut by rows. Whole entries go to
// the rank with the fewest bytes. Per-rank entries keep their copies, as do entries whose copies
// differ if the world size is unchanged.
Catalog Relayout(const Catalog& source, int world_size, bool shard_all);

}  // namespace shardkeep
