// The matcher, which pairs the leaves of a state with saved entries by the rules of Load, and plans
// how each leaf is filled. Loader::Plan calls PrepareState, then Match, and then, once the ranks
// have compared their PerRanks' keys, MatchClaim.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/load/match/saved_subtree.h"
#include "shardkeep/dcp/load/match/spare_keys.h"

namespace shardkeep {

// A PerRank of the state, paired with its saved entry. What the PerRank gets depends on the other
// ranks' keys, so Match only records this claim.
struct PerRankClaim {
  PerRank* own = nullptr;
  const Path* path = nullptr;
  int entry = 0;
  // The key of the saved value that this rank wants: the PerRank's key, or by default the rank.
  int64_t key = 0;
  // The entries that each key gets, if the value was not saved as a PerRank, for example by another
  // tool. `entry` is then the first of the saved entries. Empty for a saved PerRank.
  std::map<int64_t, std::vector<SavedKeys::Below>> plain;
};

// Flattens `state`, and returns the result, which the load's plan owns. Calls Stateful::Prepare on
// each object, and so runs the caller's code. `inside` is the path of the PerRank whose value
// `state` is, or null for a whole state.
absl::StatusOr<FlatState*> PrepareState(SavedSubtree& subtree, State& state,
                                        const Path* inside = nullptr);

// What Match cannot decide without the other ranks.
struct Unsettled {
  // The claims of the state's PerRanks, in the order of their paths.
  std::vector<PerRankClaim> claims;
  std::vector<Spare> spares;
};

// Matches the leaves of `flat` with the entries of `subtree`. Marks the entries, and adds to the
// plan and the MatchReport of the subtree's LoadContext. Does not change the caller's state.
absl::StatusOr<Unsettled> Match(SavedSubtree& subtree, FlatState& flat);

// Prepares and matches the value of the PerRank of `claim`, which runs the caller's code. `resized`
// says whether the job's keys differ from the saved keys, in which case the PerRank's OnResize
// policy applies.
absl::Status MatchClaim(LoadContext& context, const PerRankClaim& claim, bool resized);

}  // namespace shardkeep
