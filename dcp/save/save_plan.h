// A rank's part of the plan of a save, which is kept while the structure of the state is unchanged.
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

  std::string DescribeDiffering(const std::vector<Differing>& entries) const;

  // The call that last changed the plan, or 0 while it is changing. Ranks that have the same id
  // have parts of the same plan.
  uint64_t id = 0;
  // What this rank's state looked like.
  Description description;
  // On rank 0 only.
  Survey survey;

  // Entries that several ranks hold, and those of them whose copies differed.
  std::vector<int64_t> contested;
  std::vector<Differing> differing;

  std::string encoded;
  Catalog catalog;
  // -1 for entries that this rank does not have.
  std::vector<int> leaf_of_entry;
  std::vector<Write> writes;
};

// As in SaveOptions.
struct ReplicaRules {
  ReplicaCheck check = ReplicaCheck::kWhole;
  bool fail_on_differing = false;

  // As for Operation::Agree.
  NamedValues Terms() const;
};

// Collective. Makes `plan`, which is null or from an earlier call, the one for the ranks'
// snapshots.
absl::Status AgreeOnPlan(Operation& operation, const CapturedState& captured,
                         const ReplicaRules& rules, std::shared_ptr<SavePlan>& plan);

}  // namespace shardkeep
