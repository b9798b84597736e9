// Opens a foreign checkpoint together with all its parts: the files and subfolders that a trainer
// puts beside the weights, such as optimizer.pt. Each part becomes a top-level key. OpenCheckpoint
// calls the Open functions. storage/run/ and storage/destinations/ use the others to recognise such
// checkpoints.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// The file in which the transformers Trainer keeps its counters and its log.
inline constexpr char kTrainerState[] = "trainer_state.json";

// In all these functions, `names` is the sorted listing of the folder.

// Opens the foreign checkpoint in `folder`, or returns null if the folder is none. Each part is
// either read, or named in the catalog's `quirks.left_out`.
absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenToolFolder(
    const Location& folder, const std::vector<std::string>& names);

// Opens a file of torch.save together with its siblings, the files that add a suffix to its name. A
// sibling is another rank's own version of the file, such as iter_5_RANK1.pt beside iter_5.pt, or a
// further part, such as iter_5_optim.pt. Returns null if there is no sibling, or if the file's name
// has neither a progress number nor "last" or "latest".
absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenWithSiblings(const Location& file);
// Returns whether OpenWithSiblings would open `name` as a sibling of another file in `names`.
bool IsSibling(const std::string& name, const std::vector<std::string>& names);

// Returns whether the folder has a file or a DCP folder for each part of the state, the model
// included, as with model.pt beside optimizer.pt. A tag folder of DeepSpeed beside a trainer's own
// files counts too.
absl::StatusOr<bool> HasFilePerPart(const Location& folder, const std::vector<std::string>& names);

// Returns whether trainers use this name for a part beside the weights, such as optimizer.pt,
// rng_state_0.pth or trainer_state.json.
bool IsSideFile(const std::string& name);
// Returns whether any of the names is that of a file with the state of an optimizer, a scheduler or
// random generators.
bool HasTrainerState(const std::vector<std::string>& names);

}  // namespace shardkeep
