// Tells the checkpoints in one folder of another trainer's run from whatever else lies there, such
// as data sets and final weights. FindForeignRun calls it for each folder that it searches.
#pragma once

#include <string>
#include <vector>

#include "shardkeep/storage/run/foreign_run.h"

namespace shardkeep {

// Adds the checkpoints of one folder, whose listing is `names`, to `run`, and also its pointer: a
// file such as `latest` that names the newest. `above` is the folder's path relative to `root`:
// empty, or ending in a slash. With `only_numbered`, only names with a number and the pointer's
// target count. That option is for a folder that is itself a checkpoint, whose other files are its
// parts.
absl::Status SearchFolder(const Location& root, const std::string& above,
                          const std::vector<std::string>& names, bool only_numbered,
                          ForeignRun& run);

// Returns whether a load of `folder`, whose listing is `names`, would find a checkpoint whose save
// has got as far as its index, in any format.
absl::StatusOr<bool> HasIndex(const Location& folder, const std::vector<std::string>& names);

}  // namespace shardkeep
