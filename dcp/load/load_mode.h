// Chooses between direct reads and an exchange for a load in LoadMode::kAuto. load.cc calls
// ChooseMode when there are several ranks and all of them have the checkpoint open.
#pragma once

#include "shardkeep/dcp/load/loader.h"

namespace shardkeep {

// Collective. Returns kDirect or kExchange, the same on every rank, by the rule of ExchangePays.
// `loader` must have planned the load, and `reads` is what this rank would read directly.
absl::StatusOr<LoadMode> ChooseMode(Operation& operation, Loader& loader,
                                    CheckpointReader& checkpoint, const ReadPlan& reads);

}  // namespace shardkeep
