// Finds the model in a training state. Selection::Of calls FindModelPart for an export to a Hugging
// Face folder that was given no prefix.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/planner/catalog.h"

namespace shardkeep {

// Returns the dotted name of the one subtree that has weights and is not an optimizer, such as
// "model", or "" if the weights lie at the top level. If the choice is not obvious, returns
// InvalidArgument with a list of the prefixes to choose from.
absl::StatusOr<std::string> FindModelPart(const Catalog& catalog);

}  // namespace shardkeep
