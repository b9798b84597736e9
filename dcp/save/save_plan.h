// The plan of a save: the catalog, and which pieces this rank writes. The Session caches the plan
// for as long as the structure of the state is unchanged. PlannedSave and LiveState get theirs from
// AgreeOnPlan.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/state/captured_state.h"
#include "shardkeep/planner/survey.h"

namespace shardkeep {

struct SavePlan {
  // What only rank 0 keeps. A Survey of the job takes several times the room of the descriptions,
  // so it is made again whenever the entries that differ change.
  struct Overview {
    // Returns the serialized catalog for these `differing` entries, and sets `contested`.
    absl::StatusOr<std::string> MakeCatalog(const std::vector<Differing>& differing);

    // The two parts of the ranks' descriptions.
    Grouped<std::string> common;
    Grouped<std::string> particulars;
    std::vector<Contested> contested;
  };

  // Derives this rank's writes from `bytes`, the serialized catalog that rank 0 made.
  absl::Status Adopt(std::string_view bytes, const std::vector<Leaf>& leaves, int rank);

  // The number of the operation that last changed the plan, or 0 while the plan is changing. Ranks
  // that have the same id have parts of the same plan.
  uint64_t id = 0;
  // The description of this rank's state when the plan was made.
  Description description;
  Overview overview;

  // The entries that several ranks hold, and those of them whose copies differed when last
  // compared.
  std::vector<int64_t> contested;
  std::vector<Differing> differing;
  // The paths of the entries that differ, and of those that are tied to one.
  std::vector<Path> differing_paths;

  // The catalog, serialized as it goes into the index. A save frees it on all ranks but 0.
  std::string encoded;
  // The checksum of `encoded`, which all ranks keep.
  uint64_t checksum = 0;
  // The decoded catalog. Only a LiveState needs it, and fills it in.
  std::optional<Catalog> catalog;
  // For each entry of the catalog, the position of this rank's leaf, or -1 if it has none.
  std::vector<int> leaf_of_entry;
  // What this rank writes.
  std::vector<Write> writes;
};

// Returns a message that names `paths` as differing between ranks, and says what to do.
std::string DescribeDiffering(const std::vector<Path>& paths);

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
