// Tells the checkpoints in one folder of another trainer's run from whatever else lies there.
#pragma once

#include <string>
#include <vector>

#include "shardkeep/storage/run/foreign_run.h"

namespace shardkeep {

// Adds the folder's checkpoints and its pointer to `run`. `above` is the folder's path from `root`:
// empty, or ending in a slash. `only_numbered` is for a folder that is a checkpoint too, whose
// other files are its parts.
absl::Status SearchFolder(const Location& root, const std::string& above,
                          const std::vector<std::string>& names, bool only_numbered,
                          ForeignRun& run);

// Whether a load of the folder would find a checkpoint whose save has got as far as its index.
absl::StatusOr<bool> HasIndex(const Location& folder, const std::vector<std::string>& names);

}  // namespace shardkeep
