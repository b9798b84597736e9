// Rank 0's picture of the whole job's state, from which the plan of a save is made:
//
//   1. Survey::Merge joins the ranks' descriptions, and checks agreement and coverage.
//   2. The ranks fingerprint the leaves in contested(), and FindDiffering compares them.
//   3. ChooseWriters turns the survey into the catalog.
//
// For regular layouts, time and memory grow with tensors plus ranks, not with their product.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "shardkeep/planner/catalog.h"
#include "shardkeep/planner/description.h"
#include "shardkeep/planner/distribution.h"

namespace shardkeep {

// For each contested entry that a rank holds, the fingerprint of each of its boxes.
using Fingerprints = absl::flat_hash_map<int, absl::InlinedVector<uint64_t, 1>>;

// An entry whose copies differ.
struct Differing {
  int entry = 0;
  // As in Entry.
  bool interchangeable = false;

  bool operator==(const Differing&) const = default;
};

struct Survey {
  // An entry of the catalog, before it is known who writes it.
  struct Item {
    Entry entry;
    std::shared_ptr<const Distribution> distribution;
  };

  // Errors name the key and the ranks at fault.
  static absl::StatusOr<Survey> Merge(const Grouped<std::string>& common,
                                      const std::vector<std::string>& particulars);

  // Whether an entry has several copies, be they declared or assumed to be equal.
  bool contested(int entry) const;

  // The contested entries whose copies differ, in increasing order.
  absl::StatusOr<std::vector<Differing>> FindDiffering(
      const Grouped<Fingerprints>& fingerprints) const;

  int world_size = 1;
  std::vector<Item> items;
  // Each distinct note of any rank, those of lower ranks first.
  std::vector<Note> notes;
  bool has_pickles = false;
};

// Stores every copy of the `differing` entries, and one copy of each other entry, with the bytes
// spread evenly over the ranks that could write them. Deterministic.
Catalog ChooseWriters(const Survey& survey, const std::vector<Differing>& differing);

}  // namespace shardkeep
