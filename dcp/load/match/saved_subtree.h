// The saved leaves that one state tree is loaded from: a whole checkpoint, or one rank's PerRank.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "shardkeep/dcp/load/match/key_rules.h"
#include "shardkeep/dcp/load/match/load_plan.h"
#include "shardkeep/dcp/load/match/match_report.h"
#include "shardkeep/dcp/load/match/saved_keys.h"
#include "shardkeep/dcp/load/source/load_source.h"

namespace shardkeep {

// What the parts of one rank's load share.
struct LoadContext {
  const LoadSource& source;
  const Backend& backend;
  int rank = 0;
  int world_size = 1;
  // For Read and Gather: sharded tensors may be made whole, and a PerRank gets every saved value.
  bool reading = false;
  OnDiffering on_differing = OnDiffering::kError;
  KeyRules rules;
  LoadPlan plan;
  MatchReport matches;
  // Keys whose copies differ, and of which this rank gets another rank's.
  std::vector<std::string> borrowed;
  // Those of them that are not interchangeable.
  std::vector<std::string> unmarked;
  // As Loader::unfilled.
  std::set<std::string> unfilled;

  // Refuses the unmarked keys unless `on_differing` allows them, and warns of the borrowed ones.
  absl::Status JudgeBorrowed();
};

class SavedSubtree {
 public:
  static absl::StatusOr<SavedSubtree> OfSource(LoadContext& context, const std::string& prefix,
                                               const SavedKeys::Renames& rename);
  // Reads the catalog of the subtree. The rules for keys apply if it is for a PerRank at `path`.
  static absl::StatusOr<SavedSubtree> OfPerRank(LoadContext& context, const LeafRef& holder,
                                                const Path* path = nullptr);

  // The same for entries of the origin that were not saved per rank, with the copies of `rank`.
  static absl::StatusOr<SavedSubtree> OfPlain(LoadContext& context,
                                              const std::vector<SavedKeys::Below>& entries,
                                              int rank, const Path* path);

  LoadContext& context() const { return context_; }
  const Catalog& catalog() const { return catalog_; }
  SavedKeys& keys() { return keys_; }
  // As in Findings.
  std::string& marks() { return marks_; }

  // The copy of an entry that this rank loads, whole or `into` a tensor. Marks the entry as used.
  absl::StatusOr<LeafRef> Take(int entry, const Leaf* into = nullptr);
  // Plans to read a plain value.
  absl::Status TakeValue(int entry, State& into);

  // Whether `object` is the root, and the entry is of a part that another trainer or a Checkpointer
  // has saved beside it.
  bool IsBesideRoot(const Path& object, int entry) const;

  // Whether the same ranks are loading, and only others than this one had the entry.
  bool IsOfOthers(int entry) const;
  // Those of the entries for which that is not so.
  std::vector<SavedKeys::Below> Own(std::vector<SavedKeys::Below> entries) const;

  // A value that is telling, now. It does not mark the entry.
  absl::StatusOr<State> Tell(int entry) const;

  // Whether Grow would take an entry.
  bool CanGrow(int entry) const { return CheckGrowable(catalog_.entries[entry]).ok(); }
  // Plans to make `into` the tree of these entries, with new tensors. `into` must stay in place.
  // With `gather`, it also takes tensors that were saved sharded.
  absl::Status Grow(const std::vector<SavedKeys::Below>& entries, State& into, bool gather = false);
  // Plans to make `into` a copy of a per-rank entry.
  static absl::Status GrowCopy(LoadContext& context, int entry, int copy, State& into);
  // Plans to put every copy of a per-rank entry in `all`, by key.
  static absl::Status GrowAll(LoadContext& context, int entry, Map& all);

 private:
  SavedSubtree(LoadContext& context, const Catalog& catalog, SavedKeys keys,
               std::vector<LeafRef> stored)
      : context_(context),
        catalog_(catalog),
        keys_(std::move(keys)),
        stored_(std::move(stored)),
        marks_(catalog.entries.size(), 0) {}

  static absl::StatusOr<SavedSubtree> OfSubtree(LoadContext& context, const Catalog& sub_catalog,
                                                std::vector<LeafRef> stored, const Path* path);
  absl::StatusOr<int> OwnCopyFor(const Entry& saved, const Leaf* into) const;
  absl::Status CheckGrowable(const Entry& saved) const;
  absl::Status GrowTensor(int entry, State& into);
  absl::Status GrowPerRank(int entry, State& into);

  LoadContext& context_;
  const Catalog& catalog_;
  SavedKeys keys_;
  // For a subtree, by entry.
  std::vector<LeafRef> stored_;
  std::string marks_;
  // The new tensors by entry, so that tied ones come back tied.
  absl::flat_hash_map<int, State::Tensor> grown_;
};

// Plans to make `into` the tree of the keys under these dotted names, or of all keys if there are
// none, with whole tensors.
absl::Status GrowWhole(LoadContext& context, const std::vector<std::string>& names, State& into);

}  // namespace shardkeep
