// Reading Shardkeep's own format.
#pragma once

#include <memory>

#include "shardkeep/storage/checkpoint_reader.h"
#include "shardkeep/storage/native/index.h"

namespace shardkeep {

// Touches no shard file: a footer is read when one of its pieces is wanted.
absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenNative(const Location& folder,
                                                             const Index& index);

}  // namespace shardkeep
