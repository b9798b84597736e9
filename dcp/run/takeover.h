// Going on from a checkpoint that no Checkpointer saved.
#pragma once

#include <set>
#include <string>

#include "shardkeep/dcp/engine/saved_keys.h"
#include "shardkeep/storage/checkpoint.h"

namespace shardkeep {

// How far the trainer had got: by a counter that it saved, else by the name that it gave the
// checkpoint, else by the steps of its optimizer.
absl::StatusOr<Label> GuessLabel(Checkpoint& checkpoint);

// Whether MatchParts needs to know that a part of this name is wanted.
bool IsUsualPart(const std::string& name);

// For those of the `wanted` parts that were saved under another usual name, such as "state_dict"
// for "model".
SavedKeys::Renames MatchParts(const Catalog& catalog, const std::set<std::string>& wanted);

}  // namespace shardkeep
