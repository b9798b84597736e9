// The saves that one job adds to a run folder.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardkeep/storage/commit.h"
#include "shardkeep/storage/run_folder.h"

namespace shardkeep {

// What a job carries from one save to the next. It matters on the rank that commits.
struct Lineage {
  // Of the checkpoint that the job last resumed from or saved.
  std::string name;
  int64_t sequence = 0;
  // A job clears the unfinished saves of others only before its first, so that an old job that is
  // still alive does not keep failing the saves of its successor.
  bool has_saved = false;
  bool has_committed = false;
  // Its own failed saves, which it has yet to clear.
  std::vector<std::string> failed;
};

// `run` and `lineage` must outlive the result.
std::unique_ptr<Destination> InRun(RunFolder& run, Lineage& lineage, Label label, bool pinned);

}  // namespace shardkeep
