// Lays a saved catalog out for another number of ranks. dcp/export/exporter.cc uses the result as
// the plan of the files that a conversion or an export writes.
#pragma once

#include "shardkeep/planner/catalog.h"

namespace shardkeep {

// Returns a catalog with the entries of `source`, in the same order, written by `world_size` ranks.
// Tensors that were sharded are cut along the same dimension; with `shard_all`, the other tensors
// are cut by rows. Each whole entry goes to the rank with the fewest bytes so far. Per-rank entries
// keep their copies. So do entries whose copies differ, if the world size is unchanged.
Catalog Relayout(const Catalog& source, int world_size, bool shard_all);

}  // namespace shardkeep
