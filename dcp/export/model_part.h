// Finding the model in a training state.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/planner/catalog.h"

namespace shardkeep {

// The dotted name of the one part that has weights and is no optimizer, or "" if the weights lie at
// the top. If there are several, the error lists them.
absl::StatusOr<std::string> FindModelPart(const Catalog& catalog);

}  // namespace shardkeep
