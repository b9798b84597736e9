// Rank 0's picture of the whole job's state, from which dcp/save/save_plan.cc plans a save:
//
//   1. Survey::Merge joins the ranks' descriptions, and checks agreement and coverage.
//   2. The ranks fingerprint (hash) the contested() leaves, and FindDiffering compares the results.
//   3. ChooseWriters turns the survey into the catalog.
//
// For mesh layouts, time and memory grow with tensors plus ranks, not with their product.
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

struct Survey {
  // An entry of the catalog, before it is known who writes it.
  struct Item {
    Entry entry;
    std::shared_ptr<const Distribution> distribution;
  };

  // Joins the ranks' descriptions: `common` and `particulars` are the two parts of each rank's
  // Description. Returns an error, with the key and the ranks at fault, if the ranks disagree on a
  // leaf or their shards do not tile a tensor.
  static absl::StatusOr<Survey> Merge(const Grouped<std::string>& common,
                                      const std::vector<std::string>& particulars);

  // Returns whether the ranks hold several copies of an entry, declared or assumed to be equal,
  // which must therefore be compared.
  bool contested(int entry) const;

  // Returns the contested entries whose copies differ, in increasing order. Returns an error if
  // such copies cannot all be stored, because a rank has a part in two of them.
  absl::StatusOr<std::vector<Differing>> FindDiffering(
      const Grouped<Fingerprints>& fingerprints) const;

  int world_size = 1;
  std::vector<Item> items;
  // Each distinct note of any rank, with the notes of lower ranks first.
  std::vector<Note> notes;
  // Whether any rank has a value with a pickled or opaque part.
  bool has_pickles = false;
};

// Returns the catalog of the save. The catalog stores every copy of the `differing` entries and one
// copy of each other entry, with the bytes spread evenly over the ranks that could write them.
// Deterministic.
Catalog ChooseWriters(const Survey& survey, const std::vector<Differing>& differing);

}  // namespace shardkeep
