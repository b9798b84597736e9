// Finds the weights in a Hugging Face folder, and adds them to a ForeignReader. OpenToolFolder and
// OpenCheckpoint call AddHuggingFace. storage/run/ and storage/destinations/ use the tests of
// names.
#pragma once

#include <string>
#include <vector>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// Returns whether the name is that of a file of weights, safetensors or pickled, or of an index of
// such files.
bool IsHuggingFaceWeights(const std::string& name);

// Returns whether the name says that the weights have further files, as
// model-00001-of-00003.safetensors does.
bool IsOneOfSeveral(const std::string& name);

// Returns whether the name is that of a safetensors file that one of DCP's ranks wrote. The second
// rank writes shard-00002-model-00001-of-00001.safetensors.
bool IsFromRank(const std::string& name);

// Adds the folder's weights to the checkpoint. `names` is the folder's listing, and
// IsHuggingFaceWeights must hold for at least one name.
//
// The first of these that exists is taken: model.safetensors, its index, the only other safetensors
// index, and the only other safetensors file or those that DCP's ranks wrote. After them come
// pytorch_model.bin, the only index of pickled files, and the only pickled file. Symbolic links in
// the folder are followed, as the hub's cache needs. An index that names a file in another folder
// is refused.
absl::Status AddHuggingFace(ForeignReader& checkpoint, const std::vector<std::string>& names);

}  // namespace shardkeep
