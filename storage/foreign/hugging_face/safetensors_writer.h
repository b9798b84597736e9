// Lays out one safetensors file. Shared by the two exports that write such files: LayOutSafetensors
// and LayOutHuggingFace.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/foreign/export_layout.h"

namespace shardkeep {

// Returns the numbers of the catalog's tensor entries. Fails if there is none, or if the format
// cannot hold a name or a dtype. Plain values are left out, with a warning in `out`.
absl::StatusOr<std::vector<int>> FlatTensors(const Catalog& catalog, Outputs& out);

// Returns the layout of a file `name` that holds these tensor entries whole. `ties` maps each tied
// name that is left out to the name under which this file has the same tensor.
absl::StatusOr<std::unique_ptr<OutputFile>> SafetensorsFile(
    std::string name, const Catalog& catalog, std::vector<int> entries,
    const std::map<std::string, std::string>& ties);

}  // namespace shardkeep
