// The plan of a save: the catalog, and which pieces this rank writes. The Session caches the plan
// for as long as the structure of the state is unchanged. PlannedSave and LiveState get theirs from
// AgreeOnPlan.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/state/captured_state.h"
#include "shardkeep/planner/survey.h"

namespace shardkeep {

struct SavePlan {
  // Takes the catalog that rank 0 made, and derives this rank's writes.
  absl::Status Adopt(std::string encoded_catalog, const std::vector<LeafSpec>& leaves, int rank);

  // Returns a message that names `entries` as differing between ranks, and says what to do.
  std::string DescribeDiffering(const std::vector<Differing>& entries) const;

  // The number of the operation that last changed the plan, or 0 while the plan is changing. Ranks
  // that have the same id have parts of the same plan.
  uint64_t id = 0;
  // The description of this rank's state when the plan was made.
  Description description;
  // The merged descriptions of all ranks. Set on rank 0 only.
  Survey survey;

  // The entries that several ranks hold, and those of them whose copies differed when last
  // compared.
  std::vector<int64_t> contested;
  std::vector<Differing> differing;

  // The catalog, serialized as it goes into the index, and decoded.
  std::string encoded;
  Catalog catalog;
  // For each entry of the catalog, the position of this rank's leaf, or -1 if it has none.
  std::vector<int> leaf_of_entry;
  // What this rank writes.
  std::vector<Write> writes;
};

// How the ranks' copies of an entry are compared: the options `replica_check` and
// `fail_on_differing` of SaveOptions.
struct ReplicaRules {
  ReplicaCheck check = ReplicaCheck::kWhole;
  bool fail_on_differing = false;

  // Returns the two options as terms for Operation::Agree.
  NamedValues Terms() const;
};

// Collective. Sets `plan` to the plan for the ranks' captured states. On entry `plan` is null or
// the plan of an earlier call, which is reused if no rank's structure has changed. Replicas are
// compared in either case.
absl::Status AgreeOnPlan(Operation& operation, const CapturedState& captured,
                         const ReplicaRules& rules, std::shared_ptr<SavePlan>& plan);

}  // namespace shardkeep
