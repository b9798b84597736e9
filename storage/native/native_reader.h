// The CheckpointReader for Shardkeep's own format. OpenCheckpoint calls OpenNative for a folder
// that has an index.pb.
#pragma once

#include <memory>

#include "shardkeep/storage/checkpoint_reader.h"
#include "shardkeep/storage/native/index.h"

namespace shardkeep {

// Returns a reader of the checkpoint in `folder`, whose index is `index`. Touches no shard file: a
// footer is read when one of its pieces is wanted. Returns DataLoss if the catalog is invalid.
absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenNative(const Location& folder,
                                                             const Index& index);

}  // namespace shardkeep
