// Matching the leaves of a state with saved ones: the rules of Load.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/load/match/saved_subtree.h"
#include "shardkeep/dcp/load/match/spare_keys.h"

namespace shardkeep {

// A PerRank of the state, and its entry. What it gets depends on the other ranks' keys.
struct PerRankClaim {
  PerRank* own = nullptr;
  const Path* path = nullptr;
  int entry = 0;
  int64_t key = 0;
  // If it was not saved as a PerRank, as by another tool: what each key gets. `entry` is then the
  // first of those.
  std::map<int64_t, std::vector<SavedKeys::Below>> plain;
};

// Flattens `state` into the plan, preparing its stateful objects. Runs the caller's code.
absl::StatusOr<FlatState*> PrepareState(SavedSubtree& subtree, State& state,
                                        const Path* inside = nullptr);

// What a binding cannot settle without the other ranks.
struct Unsettled {
  // In the order of their paths.
  std::vector<PerRankClaim> claims;
  std::vector<Spare> spares;
};

// Adds to the plan and the findings what loading `flat` takes. Changes nothing of the caller's.
absl::StatusOr<Unsettled> Match(SavedSubtree& subtree, FlatState& flat);

// The same for a PerRank. `resized` says whether the job's keys differ from the saved ones. Runs
// the caller's code.
absl::Status MatchClaim(LoadContext& context, const PerRankClaim& claim, bool resized);

}  // namespace shardkeep
