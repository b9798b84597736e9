// Decides from the ranks' hashes whether copies that should be equal are. dcp/save/save_plan.cc
// calls FindDiffering on rank 0, in every save.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "shardkeep/planner/description.h"
#include "shardkeep/planner/distribution.h"

namespace shardkeep {

// An entry of which the ranks hold several copies, declared or assumed to be equal, which must
// therefore be compared.
struct Contested {
  int entry = 0;
  Path path;
  // Whether the entry is a module's buffer.
  bool interchangeable = false;
  std::shared_ptr<const Distribution> distribution;
};

// The fingerprint (hash) of each of a rank's boxes, by entry. Only entries that have several copies
// to compare are listed.
using Fingerprints = absl::flat_hash_map<int, absl::InlinedVector<uint64_t, 1>>;

// An entry whose copies differ.
struct Differing {
  int entry = 0;
  // Whether any copy may stand for all. ChooseWriters copies this to Entry::interchangeable.
  bool interchangeable = false;

  bool operator==(const Differing&) const = default;
};

// Returns those of the `contested` entries whose copies differ, in the same order. Returns an error
// if such copies cannot all be stored, because a rank has a part in two of them.
absl::StatusOr<std::vector<Differing>> FindDiffering(const std::vector<Contested>& contested,
                                                     const Grouped<Fingerprints>& fingerprints);

}  // namespace shardkeep
