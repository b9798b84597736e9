// The interface through which a save or an export checks, opens and commits its target.
// CommitRounds (dcp/save/commit_rounds.h) calls it, in the numbered steps of
// storage/native/commit.h. InFolder, InRun and AsExport make the three kinds.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/native/commit.h"
#include "shardkeep/storage/run/donors.h"

namespace shardkeep {

using Warnings = std::vector<std::string>;

// Adds the warning "`consequence`: message" if `status` is an error.
inline void WarnIfError(const absl::Status& status, const char* consequence, Warnings& warnings) {
  if (!status.ok()) warnings.push_back(absl::StrCat(consequence, ": ", status.message()));
}

// Where one save goes. Any rank may call Terms and Folder; only rank 0 calls the other functions.
class Destination {
 public:
  virtual ~Destination() = default;

  // Returns the arguments that all ranks must agree on, as pairs of a name and a value, such as
  // "the path" and the path. Returns an error if an argument is invalid.
  virtual absl::StatusOr<NamedValues> Terms() const = 0;
  // Returns the folder into which the ranks write the files of the save `save_id`.
  virtual Location Folder(uint64_t save_id) const = 0;

  // Step 1: checks that the save may go ahead, and changes nothing in the store.
  virtual absl::Status Check() = 0;
  // Returns the checkpoints that an incremental save may take files from. Call after Open.
  virtual Donors FindDonors() { return {}; }
  // Step 2: clears what earlier saves left, and makes the ticket of the save `save_id`.
  virtual absl::Status Open(uint64_t save_id, Warnings& warnings) = 0;
  // Returns the path of a file that the save replaces, or an empty string if there is none. The new
  // files take its permissions before they hold any data. Call after Open.
  virtual std::string Predecessor() const { return ""; }
  // Steps 6 and 7: publishes the checkpoint, and removes the one that it replaces. After an error
  // the new checkpoint is whole or absent. An export to a foreign format uses only the save id of
  // `index`.
  virtual absl::Status Commit(Index& index, Warnings& warnings) = 0;
  // Clears what it can of a save that failed in step 2 or later, unless the save did commit.
  virtual void Abandon(uint64_t save_id) = 0;
};

// The options of InFolder.
struct FolderRules {
  bool overwrite = false;
  // Whether also to write the .metadata file by which programs that were written for DCP recognise
  // a finished checkpoint.
  bool as_dcp = false;
  // Whether the save is a conversion of the checkpoint that it replaces.
  bool in_place = false;
  // Whether the conversion in place changes only the layout, and so may replace a checkpoint of a
  // run.
  bool lossless = false;
  // The last step of the commit, or null.
  std::function<absl::Status()> on_committed;
};

// Returns the destination for a native checkpoint that has `folder` to itself.
std::unique_ptr<Destination> InFolder(Location folder, const FolderRules& rules);

}  // namespace shardkeep
