// Which earlier checkpoints of its run an incremental save may take files from. Lineage chooses
// them on rank 0, and dcp/save/increment.cc takes the files on each rank.
#pragma once

#include <string>
#include <vector>

namespace shardkeep {

// Names of folders beside that of the save.
struct Donors {
  // The checkpoint to take files from, or empty if there is none.
  std::string source;
  // The checkpoints with which the new one must share no file.
  std::vector<std::string> avoided;
};

}  // namespace shardkeep
