// Finding the weights in a Hugging Face folder.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// Whether this is the name of a file of weights, safetensors or pickled, or of an index of them.
bool IsHuggingFaceWeights(const std::string& name);

// As in model-00001-of-00003.safetensors.
bool IsOneOfSeveral(const std::string& name);

// As in shard-00002-model-00001-of-00001.safetensors, which DCP's second rank writes.
bool IsFromRank(const std::string& name);

// Adds, of the folder's `names`, the first that there is of: model.safetensors, its index, the
// only other index, the only other safetensors file or those that DCP's ranks wrote, and then the
// same of pytorch_model.bin. Symbolic links in the folder are followed, as the hub's cache needs; a
// name in an index that has a folder in it is refused.
absl::Status AddHuggingFace(ForeignReader& checkpoint, const std::vector<std::string>& names);

}  // namespace shardkeep
