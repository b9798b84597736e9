// How a save becomes a checkpoint. If the job dies during a step, a reader sees what is on the
// right.
//
//   1. One rank checks the destination (CheckDestination).                  the old checkpoint
//   2. Each rank writes and syncs its files, under names unique to the save. the old checkpoint
//   3. One rank checks that it sees every file (CheckVisible).              the old checkpoint
//   4. Every rank promises not to remove its files.                         the old checkpoint
//   5. One rank publishes index.pb in one atomic, durable step (Commit).    the old or the new one
//   6. It removes the files that the replaced index named, and no others.   the new checkpoint
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/index.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

// AlreadyExists if the folder holds a checkpoint, of any known format, that may not be replaced.
absl::Status CheckDestination(const Location& folder, IfExists if_exists);

// Catches a path that leads to different disks on different ranks.
absl::Status CheckVisible(const Location& folder, uint64_t save_id, const ShardFile& file);

// Returns warnings about replaced files that are still there. After an error the folder holds the
// old checkpoint or the new one, whole.
absl::StatusOr<std::vector<std::string>> Commit(const Location& folder, const Index& index,
                                                IfExists if_exists);

// Tries every file, and returns the first error.
absl::Status RemoveShards(const Location& folder, uint64_t save_id,
                          const std::vector<ShardFile>& files);

}  // namespace shardkeep
