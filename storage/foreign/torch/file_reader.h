// Reading the files of torch.save: one, those of a Hugging Face folder, or one for each rank.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// Adds, under `base`, the one tree that these ranks' files make up.
absl::Status AddTorchFiles(ForeignReader& checkpoint, const std::map<int, std::string>& by_rank,
                           const Path& base);

// Adds the keys in all these files of the folder. `homes` is as for AddSafetensors.
absl::Status AddWholeTorchFiles(ForeignReader& checkpoint, const std::vector<std::string>& names,
                                const std::map<std::string, std::string>& homes);

// As in rank_0-world_4.pt, model_world_size_4_rank_0.pt or rank0-of-4-optimizer.pt.
bool IsRankFile(const std::string& name);

// Adds the sets of files, one file for each rank, that any of these names belongs to. If there are
// several, each is under the key that its names begin with.
absl::Status AddRankFiles(ForeignReader& checkpoint, const std::vector<std::string>& names);

}  // namespace shardkeep
