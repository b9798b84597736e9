// Finds a state's parts (its top-level keys, such as "model" and "optimizer") in a checkpoint that
// no Checkpointer saved, where they may have other names. resume.cc uses the result to rename the
// saved keys.
#pragma once

#include <set>
#include <string>

#include "shardkeep/dcp/load/match/saved_keys.h"
#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// Returns whether trainers commonly use `name` for a part, such as "model" or "lr_scheduler". Only
// such names need to be passed to MatchParts.
bool IsUsualPart(const std::string& name);

// Returns the renames, as pairs of a saved and a wanted name, for the `wanted` parts that were
// saved under another usual name: {"state_dict", "model"}, for example. A model whose weights were
// saved at the root gets {"", "model"}.
SavedKeys::Renames MatchParts(const CheckpointReader::Summary& summary,
                              const std::set<std::string>& wanted);

}  // namespace shardkeep
