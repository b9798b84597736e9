// The cost rule of LoadMode::kAuto.
#pragma once

#include "shardkeep/dcp/load/loader.h"

namespace shardkeep {

// Collective. kDirect or kExchange, for a planned load whose direct reads on this rank are `reads`.
absl::StatusOr<LoadMode> ChooseMode(Operation& operation, Loader& loader,
                                    CheckpointReader& checkpoint, const ReadPlan& reads);

}  // namespace shardkeep
