// The saved leaves that one state tree is loaded from: all of the load's source, or one rank's copy
// of a PerRank. The matcher takes entries from a SavedSubtree, and Read and Gather call GrowWhole.
//
// To "grow" a node is to plan to build it from saved entries, with newly allocated tensors, where
// the caller's state has no tensors to fill.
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

// What Loader, the matcher and the SavedSubtrees of one rank's load share.
struct LoadContext {
  const LoadSource& source;
  const Backend& backend;
  int rank = 0;
  int world_size = 1;
  // Whether the call is a Read or a Gather. Sharded tensors may then be grown whole, and a PerRank
  // gets every saved value.
  bool reading = false;
  OnDiffering on_differing = OnDiffering::kError;
  KeyRules rules;
  LoadPlan plan;
  MatchReport matches;
  // The quoted keys whose saved copies differ, and for which this rank gets the lowest rank's copy
  // because it has none of its own.
  std::vector<std::string> borrowed;
  // The keys in `borrowed` whose copies are not interchangeable (see IsInterchangeable).
  std::vector<std::string> unmarked;
  // The leaves that the load leaves wholly or partly unfilled. Loader::unfilled returns this set.
  std::set<std::string> unfilled;

  // Returns an error if there are `unmarked` keys and `on_differing` is kError. Otherwise adds a
  // warning to `matches` if there are `borrowed` keys.
  absl::Status JudgeBorrowed();
};

// A catalog with its keys, and this rank's mark for each entry. The LoadContext must outlive it.
class SavedSubtree {
 public:
  // Returns the whole of the load's source, with `prefix`, `rename` and the key rules applied. Adds
  // a warning for each rename that matches no key.
  static absl::StatusOr<SavedSubtree> OfSource(LoadContext& context, const std::string& prefix,
                                               const SavedKeys::Renames& rename);
  // Returns the subtree of `holder`, a copy of a per-rank entry, and may read storage for its
  // catalog. `path` is the path of the PerRank that is loaded. If it is null, `parts` and `drop`
  // hide nothing.
  static absl::StatusOr<SavedSubtree> OfPerRank(LoadContext& context, const LeafRef& holder,
                                                const Path* path = nullptr);

  // Returns a subtree of `entries`, which were not saved per rank but are loaded into a PerRank.
  // Uses the copies of `rank`, or the first copy where that rank has none. `path` means what it
  // means for OfPerRank.
  static absl::StatusOr<SavedSubtree> OfPlain(LoadContext& context,
                                              const std::vector<SavedKeys::Below>& entries,
                                              int rank, const Path* path);

  LoadContext& context() const { return context_; }
  const Catalog& catalog() const { return catalog_; }
  SavedKeys& keys() { return keys_; }
  // Returns this rank's mark for each entry: a byte of the bits in match_report.h, such as kUsed.
  std::string& marks() { return marks_; }

  // Returns the copy of `entry` that this rank loads, and marks the entry as used and taken. `into`
  // is the tensor leaf that will be filled, or null if the entry is loaded whole.
  absl::StatusOr<LeafRef> Take(int entry, const Leaf* into = nullptr);
  // Takes the plain value `entry`, and plans to read it into `into`.
  absl::Status TakeValue(int entry, State& into);

  // Returns whether the stateful object at the path `object` is the root of the state, and `entry`
  // was saved beside that object and not in it: in a separate file of another trainer, such as
  // optimizer.pt, or among a Checkpointer's assets or extras.
  bool IsBesideRoot(const Path& object, int entry) const;

  // Returns whether the load has the world size of the save, and only other ranks than this one had
  // `entry`. Always false for a Read or a Gather, and within a PerRank.
  bool IsOfOthers(int entry) const;
  // Returns `entries` without those for which IsOfOthers is true.
  std::vector<SavedKeys::Below> Own(std::vector<SavedKeys::Below> entries) const;

  // Returns at once the param-group value `entry` (see IsParamGroups), without marking the entry.
  absl::StatusOr<State> Tell(int entry) const;

  // Returns whether Grow, without `gather`, accepts `entry`. Except in a Read or a Gather, Grow
  // refuses a tensor that was saved sharded, and a per-rank value of another world size.
  bool CanGrow(int entry) const { return CheckGrowable(catalog_.entries[entry]).ok(); }
  // Plans to make `into` the tree of `entries`, which must not be empty, with newly allocated
  // tensors. `into` must stay in place until the plan has been carried out. With `gather`, tensors
  // that were saved sharded are accepted too, and made whole.
  absl::Status Grow(const std::vector<SavedKeys::Below>& entries, State& into, bool gather = false);
  // Plans to make `into` the tree that copy `copy` of a per-rank entry holds.
  static absl::Status GrowCopy(LoadContext& context, int entry, int copy, State& into);
  // Plans to put the copies of a per-rank entry in `all`, by key. Of copies with equal keys, the
  // first is taken.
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
  // Returns the copy of `saved` that this rank may load as its own, or -1 if there is none.
  absl::StatusOr<int> OwnCopyFor(const Entry& saved, const Leaf* into) const;
  absl::Status CheckGrowable(const Entry& saved) const;
  absl::Status GrowTensor(int entry, State& into);
  absl::Status GrowPerRank(int entry, State& into);

  LoadContext& context_;
  const Catalog& catalog_;
  SavedKeys keys_;
  // Within a PerRank, where the data of each entry is stored. Empty for the whole source.
  std::vector<LeafRef> stored_;
  std::string marks_;
  // The tensors that Grow has allocated, by the entry that stores their data, so that tied tensors
  // come back tied.
  absl::flat_hash_map<int, State::Tensor> grown_;
};

// Plans to make `into` the tree of the keys under the dotted `names`, or of all keys if `names` is
// empty, with whole tensors. Fails if nothing is saved under one of the names.
absl::Status GrowWhole(LoadContext& context, const std::vector<std::string>& names, State& into);

}  // namespace shardkeep
