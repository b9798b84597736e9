// Reads files of torch.save into a ForeignReader: a single file, the pickled weights of a Hugging
// Face folder, or one file for each rank. Called by OpenCheckpoint, folders/trainer_parts.cc and
// hugging_face/folder_reader.cc.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// Merges the files that several ranks saved into one tree, and adds that under `base`. `by_rank`
// maps each rank to its file's name.
absl::Status AddTorchFiles(ForeignReader& checkpoint, const std::map<int, std::string>& by_rank,
                           const Path& base);

// Adds the keys of each of the files `names`, without merging one file with another. `homes` maps
// some dotted keys to the file that must have each, as a Hugging Face index does. Another file's
// copy of such a key is ignored.
absl::Status AddWholeTorchFiles(ForeignReader& checkpoint, const std::vector<std::string>& names,
                                const std::map<std::string, std::string>& homes);

// Returns whether the name has both a rank and a world size, as rank_0-world_4.pt,
// model_world_size_4_rank_0.pt and rank0-of-4-optimizer.pt do.
bool IsRankFile(const std::string& name);

// Adds each set of per-rank files that one of `names` belongs to. The other ranks' names are worked
// out, so one name of a set is enough. If there are several sets, each goes under a key from its
// names, such as "model" for model_world_size_4_rank_0.pt.
absl::Status AddRankFiles(ForeignReader& checkpoint, const std::vector<std::string>& names);

}  // namespace shardkeep
