// The hashes by which ranks compare their copies of a leaf. dcp/save/save_plan.cc takes them in
// every save, for the leaves that several ranks hold.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/workers.h"
#include "shardkeep/dcp/state/captured_state.h"

namespace shardkeep {

// Returns for each of `leaves` a hash of each of its boxes, or one hash of a plain value. All ranks
// must pass the same `check` and `with_gpus`, which says whether any rank has a tensor on a GPU.
// Tensors are then hashed whole, whatever `check` says, and each where it lies.
absl::StatusOr<std::vector<Fingerprints::mapped_type>> FingerprintsOf(const CapturedState& captured,
                                                                      std::span<const int> leaves,
                                                                      ReplicaCheck check,
                                                                      bool with_gpus,
                                                                      Workers& workers);

}  // namespace shardkeep
