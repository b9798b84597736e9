// The interface through which a save or an export checks, opens and commits its target. The steps
// are those of storage/native/commit.h.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shardkeep/storage/native/commit.h"

namespace shardkeep {

using Warnings = std::vector<std::string>;

// Where one save goes. All functions but Terms and Folder are called on one rank only.
class Destination {
 public:
  virtual ~Destination() = default;

  // What the ranks must agree on: pairs of a name and a value. An error if any is invalid.
  virtual absl::StatusOr<std::vector<std::pair<std::string, std::string>>> Terms() const = 0;
  virtual Location Folder(uint64_t save_id) const = 0;

  // Step 1, which changes nothing.
  virtual absl::Status Check() = 0;
  // Step 2.
  virtual absl::Status Open(uint64_t save_id, Warnings& warnings) = 0;
  // After step 2: the path of a file that the save replaces, whose permissions the new files take
  // before they hold any data. Empty if there is none.
  virtual std::string Predecessor() const { return ""; }
  // Steps 6 and 7. After an error the new checkpoint is whole or absent. Other tools' formats
  // have no use for the index but its id.
  virtual absl::Status Commit(Index& index, Warnings& warnings) = 0;
  // After any failure from step 2 on: clears what it can, unless the save did commit.
  virtual void Abandon(uint64_t save_id) = 0;
};

struct FolderRules {
  bool overwrite = false;
  // Also write the .metadata by which programs that were written for DCP know a finished
  // checkpoint.
  bool as_dcp = false;
  // The save is a conversion of the checkpoint that it replaces.
  bool in_place = false;
  // That conversion changes the layout alone, and so may replace a checkpoint of a run.
  bool lossless = false;
};

// A folder that holds one checkpoint.
std::unique_ptr<Destination> InFolder(Location folder, const FolderRules& rules);

}  // namespace shardkeep
