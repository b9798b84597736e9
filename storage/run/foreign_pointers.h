// The files and links by which other trainers name their newest checkpoint.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

// Both paths lead from the run's folder.
struct RunPointer {
  std::string file;
  std::string target;
  int64_t written = 0;
  // Not OK if it leads nowhere.
  absl::Status fault;
};

// Sets `pointer` if the folder has one. A text file counts before a link. `above` is the folder's
// path from `root`: empty, or ending in a slash. Returns those of its `names` that are links, and
// no checkpoints of their own.
absl::StatusOr<std::set<std::string>> ReadPointers(const Location& root, const std::string& above,
                                                   const std::vector<std::string>& names,
                                                   RunPointer& pointer);

}  // namespace shardkeep
