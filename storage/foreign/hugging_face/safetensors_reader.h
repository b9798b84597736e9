// Reading safetensors files.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// In `__metadata__`: JSON that gives, for each name that was left out, the one that it is tied to.
inline constexpr char kTiesKey[] = "shardkeep.tied";

// As "BF16". Empty for a dtype that the format does not have.
std::string_view SafetensorsNameOf(DType dtype);

// Judges by the first few dozen bytes of a file.
bool LooksLikeSafetensors(std::string_view start);

// Adds, under `base`, every tensor in these files of the folder. `homes` gives, for some tensors,
// the file that must have it, and whose copy counts if other files have one too. In the catalog
// each tensor's name is one step, and its "ranks" are its files' positions. It is in several only
// if DCP wrote them.
absl::Status AddSafetensors(ForeignReader& checkpoint, const std::vector<std::string>& names,
                            const std::map<std::string, std::string>& homes, const Path& base = {});

}  // namespace shardkeep
