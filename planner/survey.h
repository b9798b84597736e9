// Rank 0's picture of the whole job's state, from which dcp/save/save_plan.cc plans a save:
//
//   1. Survey::Merge joins the ranks' descriptions, and checks agreement and coverage.
//   2. The ranks fingerprint (hash) the contested leaves, and FindDiffering compares the results.
//   3. ChooseWriters turns the survey into the catalog.
//
// For mesh layouts, time and memory grow with tensors plus ranks, not with their product.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/catalog.h"
#include "shardkeep/planner/description.h"
#include "shardkeep/planner/distribution.h"
#include "shardkeep/planner/replica_check.h"

namespace shardkeep {

struct Survey {
  // Joins the ranks' descriptions: `common` and `particulars` are the two parts of each rank's
  // Description. Returns an error, with the key and the ranks at fault, if the ranks disagree on a
  // leaf or their shards do not tile a tensor.
  static absl::StatusOr<Survey> Merge(const Grouped<std::string>& common,
                                      const Grouped<std::string>& particulars);

  // Returns the entries whose copies must be compared, in increasing order.
  std::vector<Contested> FindContested() const;

  int world_size = 1;
  // The entries of the catalog, before it is known who writes them, and how the ranks hold each.
  std::vector<Entry> entries;
  std::vector<std::shared_ptr<const Distribution>> distributions;
  // Each distinct note of any rank, with the notes of lower ranks first.
  std::vector<Note> notes;
  // Whether any rank has a value with a pickled or opaque part.
  bool has_pickles = false;
};

// Returns the catalog of the save. The catalog stores every copy of the `differing` entries and one
// copy of each other entry, with the bytes spread evenly over the ranks that could write them.
// Deterministic.
Catalog ChooseWriters(Survey survey, const std::vector<Differing>& differing);

}  // namespace shardkeep
