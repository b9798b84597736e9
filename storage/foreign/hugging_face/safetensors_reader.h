// Reads the headers of safetensors files into a ForeignReader. Called by OpenCheckpoint for a
// single file, and by folder_reader.cc and folders/trainer_parts.cc for the files of a folder.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// A key in `__metadata__`. Its value is JSON that maps the name of each tied tensor that was left
// out of the file to the name under which the tensor is stored.
inline constexpr char kTiesKey[] = "shardkeep.tied";

// Returns the format's name for a dtype, such as "BF16", or an empty string if it has none.
std::string_view SafetensorsNameOf(DType dtype);

// Returns whether a file that begins with `start` is safetensors. A few dozen bytes are enough.
bool LooksLikeSafetensors(std::string_view start);

// Adds every tensor in the files `names` to the checkpoint, under `base`. `homes` maps the names of
// some tensors to the file that must have each, as a Hugging Face index does. Another file's copy
// of such a tensor is ignored.
//
// In the catalog, a tensor's whole dotted name is one key, and the "rank" of a piece is the number
// of its file. A tensor may be spread over several files only if DCP wrote them.
absl::Status AddSafetensors(ForeignReader& checkpoint, const std::vector<std::string>& names,
                            const std::map<std::string, std::string>& homes, const Path& base = {});

}  // namespace shardkeep
