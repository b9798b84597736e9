// Reading safetensors files.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/storage/checkpoint.h"

namespace shardkeep {

// In `__metadata__`: JSON that gives, for each name that was left out, the one that it is tied to.
inline constexpr char kTiesKey[] = "shardkeep.tied";

// As "BF16". Empty for a dtype that the format does not have.
std::string_view SafetensorsNameOf(DType dtype);

// Judges by the first few dozen bytes of a file.
bool LooksLikeSafetensors(std::string_view start);

// One checkpoint of every tensor in these files of a folder. `homes` gives, for some tensors, the
// file that must have it, and whose copy counts if other files have one too. In the catalog each
// tensor has a one-step path, and its "ranks" are its files' positions. It is in several only if
// DCP wrote them.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenSafetensors(
    std::string format, const Location& folder, const std::vector<std::string>& names,
    const std::map<std::string, std::string>& homes);

}  // namespace shardkeep
