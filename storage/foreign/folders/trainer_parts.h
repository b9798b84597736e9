// Opens another tool's checkpoint together with all its parts: the files and subfolders that a
// trainer puts beside the weights. OpenCheckpoint calls it for every folder without index.pb.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// In these, `names` are the folder's.

// Null if the folder is no checkpoint of another tool. Each part is read, or named in the catalog's
// `left_out`.
absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenToolFolder(
    const Location& folder, const std::vector<std::string>& names);

// Opens a file of torch.save together with those that add a suffix to its name: each rank's own
// version of it, as in iter_5_RANK1.pt, and further parts, as in iter_5_optim.pt. Null if there are
// none, or if the file is not one of a run.
absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenWithSiblings(const Location& file);
// Whether that would open `name` as part of another file.
bool IsSibling(const std::string& name, const std::vector<std::string>& names);

// Whether the folder has a file or a DCP folder for each part of the state, the model included.
absl::StatusOr<bool> IsOfParts(const Location& folder, const std::vector<std::string>& names);

// As in optimizer.pt, rng_state_0.pth or trainer_state.json.
bool IsSideFile(const std::string& name);
// Whether a file holds an optimizer, a scheduler or generators.
bool HasTrainerState(const std::vector<std::string>& names);

}  // namespace shardkeep
