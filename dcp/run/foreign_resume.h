// Finds a state's parts in a checkpoint that no Checkpointer saved, for a resume to rename them.
#pragma once

#include <set>
#include <string>

#include "shardkeep/dcp/load/match/saved_keys.h"
#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// Whether MatchParts needs to know that a part of this name is wanted.
bool IsUsualPart(const std::string& name);

// For those of the `wanted` parts that were saved under another usual name, such as "state_dict"
// for "model", and for a model whose weights were saved at the root.
SavedKeys::Renames MatchParts(const CheckpointReader::Summary& summary,
                              const std::set<std::string>& wanted);

}  // namespace shardkeep
