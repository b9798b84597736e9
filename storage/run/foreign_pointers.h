// Reads pointers: the text files and symbolic links by which other trainers name their newest
// checkpoint, such as DeepSpeed's `latest`. SearchFolder reads them, and NewestForeign follows
// them.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

// A pointer `file`, and the checkpoint `target` that it names. Both are relative to the run folder.
struct RunPointer {
  std::string file;
  std::string target;
  // When a text pointer was last changed, in nanoseconds since 1970. 0 for a link, or if unknown.
  int64_t written = 0;
  // The error, if the pointer cannot be read or its target is missing.
  absl::Status fault;
};

// Sets `pointer` if the folder, whose listing is `names`, has one. A text file wins over a link.
// `above` is the folder's path relative to `root`: empty, or ending in a slash. Returns the names
// that are only links to a checkpoint of the folder, and so are no checkpoints of their own.
absl::StatusOr<std::set<std::string>> ReadPointers(const Location& root, const std::string& above,
                                                   const std::vector<std::string>& names,
                                                   RunPointer& pointer);

}  // namespace shardkeep
