// What a file of safetensors and a Hugging Face folder have in common.
#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/foreign/export_layout.h"

namespace shardkeep {

// The entries that are tensors, once it is checked that the format can hold them.
absl::StatusOr<std::vector<int>> FlatTensors(const Catalog& catalog, Outputs& out);

// `ties` has, for names that are left out, the name of the same tensor in this file.
absl::StatusOr<std::unique_ptr<OutputFile>> SafetensorsFile(
    std::string name, const Catalog& catalog, std::vector<int> entries,
    const std::map<std::string, std::string>& ties);

}  // namespace shardkeep
