#include "shardkeep/dcp/load/match/matcher.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/load/match/saved_view.h"

namespace shardkeep {
namespace {

// Returns the node of a leaf for writing. The cast is safe because the caller of a load passes a
// mutable state.
State* NodeOf(const Leaf& leaf) { return const_cast<State*>(leaf.node); }

// Returns whether other ranks are expected to want the same elements of `leaf` as this rank.
bool IsReplicated(const Leaf& leaf, int world_size) {
  if (leaf.sharding == nullptr) return world_size > 1;
  const MeshLayout* layout = leaf.sharding->mesh_layout();
  return layout != nullptr && Volume(layout->AxesOf(Placement::Kind::kShard)) < layout->mesh.size();
}

// Returns whether a value can be put at `path` by adding keys to maps, or in place of an empty
// root.
bool HasRoom(const State& root, const Path& path) {
  const State* node = &root;
  for (auto key = path.begin(); key != path.end(); ++key) {
    const State* next = node->Find({*key});
    if (next == nullptr) {
      return node->As<Map>() != nullptr &&
             std::none_of(key, path.end(), std::mem_fn(&Key::is_position));
    }
    node = next;
  }
  return path.empty() && root == Map();
}

// Refuses to cast one of `entries`, which are 8-bit floats, if a scale was saved beside it and is
// not loaded too. Such a tensor means nothing without its scale, as `weight` needs
// `weight_scale_inv`.
absl::Status RefuseUnscaled(SavedSubtree& subtree, const std::vector<int>& entries) {
  if (entries.empty()) return absl::OkStatus();
  const std::vector<Entry>& saved = subtree.catalog().entries;
  absl::flat_hash_map<std::string, int> by_name;
  for (int e = 0; e < std::ssize(saved); ++e) by_name[Dotted(saved[e].path)] = e;
  for (const int entry : entries) {
    const std::string name = Dotted(saved[entry].path);
    const std::string parent = name.substr(0, name.rfind('.') + 1);
    for (const std::string& scale :
         {name + "_scale_inv", name + "_scale", name + "_scales", parent + "scale_weight",
          parent + "scale", parent + "scales"}) {
      const auto found = by_name.find(scale);
      if (found == by_name.end()) continue;
      if ((subtree.marks()[found->second] & kTaken) != 0) break;
      return absl::FailedPreconditionError(absl::StrCat(
          Quoted(name), " is saved as ", ToString(saved[entry].dtype), " with the scale ",
          Quoted(scale), ", which the state has no place for, so a cast would give wrong values. ",
          "Load it into the quantized model, or dequantize the checkpoint first"));
    }
  }
  return absl::OkStatus();
}

// Does the work of one call of Match.
class Matcher {
 public:
  Matcher(SavedSubtree& subtree, FlatState& flat)
      : subtree_(subtree), context_(subtree.context()), flat_(flat) {}

  absl::StatusOr<Unsettled> Run() {
    std::vector<const Path*> paths;
    paths.reserve(flat_.leaves.size());
    for (const Leaf& leaf : flat_.leaves) paths.push_back(&leaf.path);
    const std::vector<int> entries = subtree_.keys().Match(paths);
    for (const int entry : entries) {
      if (entry >= 0) subtree_.marks()[entry] |= kUsed;
    }

    tied_refs_.resize(entries.size());
    if (flat_.inside == nullptr) context_.plan.requests.reserve(entries.size());
    SK_RETURN_IF_ERROR(MatchOverrides());
    std::vector<int> absent;
    for (int i = 0; i < std::ssize(entries); ++i) {
      const Leaf& leaf = flat_.leaves[i];
      if (overridden_[FirstOfTie(i)]) continue;
      if (entries[i] == SavedKeys::kAmbiguous && !Forgives(leaf)) {
        return absl::FailedPreconditionError(
            absl::StrCat(Quoted(NameOf(leaf)),
                         " is ambiguous: keys that are nested differently have that name"));
      }
      SK_ASSIGN_OR_RETURN(const bool found, MatchLeaf(i, entries[i]));
      if (!found) absent.push_back(i);
    }
    // A tied tensor needs to be saved under only one of its names. A rank whose shard is empty
    // cannot see a tie, and leaves the matter to the others.
    for (const int i : absent) {
      const Leaf& leaf = flat_.leaves[i];
      const bool bystander =
          leaf.sharding != nullptr && leaf.regions.empty() && Volume(leaf.shape()) > 0;
      if (TiedRefOf(i) || bystander) continue;
      report().missing.push_back(NameOf(leaf));
      if (leaf.kind != EntryKind::kValue) context_.unfilled.insert(Quoted(NameOf(leaf)));
    }
    SK_RETURN_IF_ERROR(RefuseUnscaled(subtree_, widened_));
    std::vector<Spare> spares;
    for (FlatState::Object& object : std::views::reverse(flat_.objects)) {
      FindSpare(subtree_, object, spares);
      SK_RETURN_IF_ERROR(HandFurtherValues(object));
    }
    FindSpare(subtree_, flat_, spares);
    std::ranges::sort(claims_, Precedes,
                      [](const PerRankClaim& claim) -> const Path& { return *claim.path; });
    return Unsettled{std::move(claims_), std::move(spares)};
  }

 private:
  LoadReport& report() { return context_.matches.report; }
  std::string NameOf(const Leaf& leaf) const { return Dotted(Under(flat_.inside, leaf.path)); }

  bool Forgives(const Leaf& leaf) const { return context_.rules.Forgives(flat_.inside, leaf.path); }
  int FirstOfTie(int i) const { return flat_.leaves[i].tied_to < 0 ? i : flat_.leaves[i].tied_to; }

  // Returns the saved tensor that fills the memory of leaf `i` and of the leaves tied to it, or
  // nullopt if none does yet.
  std::optional<LeafRef>& TiedRefOf(int i) { return tied_refs_[FirstOfTie(i)]; }

  static std::string KindOf(const Leaf& leaf) {
    return Describe(leaf.kind, leaf.view.dtype, leaf.shape());
  }

  absl::Status MatchOverrides() {
    overridden_.assign(flat_.leaves.size(), false);
    for (int i = 0; i < std::ssize(flat_.leaves); ++i) {
      const Leaf& leaf = flat_.leaves[i];
      const Leaf* given = context_.rules.OverrideFor(flat_.inside, leaf.path);
      if (given == nullptr || overridden_[FirstOfTie(i)]) continue;
      overridden_[FirstOfTie(i)] = true;
      if (leaf.kind == EntryKind::kValue) {
        context_.plan.changes.push_back({NodeOf(leaf), {}, *given->node});
        continue;
      }
      if (given->kind != leaf.kind || given->shape() != leaf.shape() ||
          (given->view.dtype != leaf.view.dtype && !CanCast(given->view.dtype, leaf.view.dtype))) {
        return absl::InvalidArgumentError(absl::StrCat("`overrides` has ", KindOf(*given), " for ",
                                                       Quoted(NameOf(leaf)), ", which is ",
                                                       KindOf(leaf)));
      }
      leaf.ListArrays(context_.plan.targets);
      for (const Region& region : leaf.regions) {
        context_.plan.copies.push_back({given->regions[0], region, &leaf.path});
      }
    }
    return absl::OkStatus();
  }

  // Matches leaf `i` with `entry`, which is negative if no entry has the leaf's name. Returns false
  // if nothing was saved for the leaf.
  absl::StatusOr<bool> MatchLeaf(int i, int entry) {
    const Leaf& leaf = flat_.leaves[i];
    if (leaf.kind == EntryKind::kValue) return Replace(leaf, entry);
    if (leaf.kind == EntryKind::kPerRank && ClaimPlain(leaf, entry)) return true;
    if (entry < 0) return false;
    const Entry& saved = subtree_.catalog().entries[entry];
    const bool same_type = saved.dtype == leaf.view.dtype;
    const Leeway leeway = context_.rules.LeewayFor(flat_.inside, leaf.path);
    const bool fits = saved.kind == leaf.kind && leeway.Allows(saved.shape, leaf.shape()) &&
                      (same_type || CanCast(saved.dtype, leaf.view.dtype));
    const auto note = [&](std::vector<Mismatch>& list) {
      list.push_back({NameOf(leaf), Describe(saved), KindOf(leaf)});
    };
    if (!fits) note(report().mismatched);
    if (fits && !same_type) note(report().cast);
    if (fits && saved.shape != leaf.shape()) note(report().resized);
    if (!fits || saved.shape != leaf.shape()) {
      context_.unfilled.insert(Quoted(NameOf(leaf)) +
                               (fits ? " beyond " + ToString(saved.shape) : ""));
    }
    if (!fits) return true;
    subtree_.marks()[entry] |= kTaken;
    if (!same_type && SizeOf(saved.dtype) == 1) widened_.push_back(entry);
    if (leaf.kind == EntryKind::kTensor) {
      SK_ASSIGN_OR_RETURN(const LeafRef stored, subtree_.Take(entry, &leaf));
      SK_RETURN_IF_ERROR(Fill(i, stored));
    } else {
      PerRank* own = NodeOf(leaf)->As<PerRank>();
      claims_.push_back({own, &leaf.path, entry, own->key().value_or(context_.rank)});
    }
    return true;
  }

  // Claims for a PerRank the entries under its path that were not saved per rank, and returns
  // whether it did. A saved list, or a map whose keys are numbers, has one value for each key.
  // Anything else counts as the value of every rank that saved.
  bool ClaimPlain(const Leaf& leaf, int entry) {
    PerRank* own = NodeOf(leaf)->As<PerRank>();
    if (entry >= 0 && own->value().As<State::Object>() == nullptr) return false;
    const std::vector<SavedKeys::Below> entries = subtree_.keys().Subtree(leaf.path);
    const auto is_per_rank = [&](const SavedKeys::Below& below) {
      return subtree_.catalog().entries[below.entry].kind == EntryKind::kPerRank;
    };
    if (entries.empty() || std::ranges::any_of(entries, is_per_rank)) return false;
    PerRankClaim claim{own, &leaf.path, entries[0].entry, own->key().value_or(context_.rank)};
    bool by_number = true;
    for (const auto& [number, rest] : entries) {
      subtree_.marks()[number] |= kUsed | kTaken;
      int64_t key = 0;
      by_number = by_number && !rest.empty() && absl::SimpleAtoi(rest[0].Text(), &key);
      if (by_number) claim.plain[key].push_back({number, {rest.begin() + 1, rest.end()}});
    }
    if (!by_number) {
      claim.plain.clear();
      claim.key = context_.rank;
      // The other ranks' keys need only be counted, unless OnResize::kAll wants their values.
      for (int rank = 0; rank < subtree_.catalog().world_size; ++rank) {
        auto& taken = claim.plain[rank];
        if (rank == context_.rank || own->on_resize() == OnResize::kAll) taken = entries;
      }
    }
    claims_.push_back(std::move(claim));
    return true;
  }

  // Plans to read `stored` into tensor leaf `i`. If a tied leaf already fills that memory, plans to
  // compare the two saved tensors instead.
  absl::Status Fill(int i, const LeafRef& stored) {
    const Leaf& leaf = flat_.leaves[i];
    LoadPlan& plan = context_.plan;
    std::optional<LeafRef>& tied_ref = TiedRefOf(i);
    leaf.ListArrays(plan.targets);
    const auto fill = [&](const Region& region) {
      if (!tied_ref)
        return stored.Request(region, IsReplicated(leaf, context_.world_size), plan.requests);
      if (!tied_ref->IsSameData(stored)) plan.ties.push_back({*tied_ref, stored, region.box});
      return absl::OkStatus();
    };
    const Dims& saved = stored.leaf->shape;
    for (const Region& region : leaf.regions) {
      if (saved == leaf.shape()) {
        SK_RETURN_IF_ERROR(fill(region));
      } else if (const auto part = plan.Fit(region, saved,
                                            tied_ref ? Padding::kKeep : context_.rules.padding())) {
        SK_RETURN_IF_ERROR(fill(*part));
      }
    }
    if (!tied_ref) tied_ref = stored;
    return absl::OkStatus();
  }

  // Plans to replace a plain leaf with `entry` or, if that is negative, with the subtree that was
  // saved under the leaf's path. Returns false if the leaf is to be reported as missing.
  absl::StatusOr<bool> Replace(const Leaf& leaf, int entry) {
    std::vector<SavedKeys::Below> entries = {{entry, {}}};
    if (entry < 0) {
      entries = subtree_.keys().Subtree(leaf.path);
      std::erase_if(entries, [&](const SavedKeys::Below& below) { return IsUsed(below.entry); });
      if (entries.empty()) {
        return leaf.path.empty() ||
               (context_.source.catalog().quirks.omits_empty_maps && *leaf.node == Map());
      }
      // A rank that had nothing there takes what the others had, unless it has an empty container.
      if (std::vector<SavedKeys::Below> own = subtree_.Own(entries); !own.empty()) {
        entries = std::move(own);
      } else if (*leaf.node == Map() || *leaf.node == List()) {
        return true;
      }
    }
    for (const SavedKeys::Below& below : entries) {
      if (subtree_.CanGrow(below.entry) || !Forgives(leaf)) continue;
      report().mismatched.push_back(
          {NameOf(leaf), Describe(subtree_.catalog().entries[below.entry]), KindOf(leaf)});
      return true;
    }
    State& replacement = context_.plan.changes.emplace_back(LoadPlan::Change{NodeOf(leaf)}).state;
    SK_RETURN_IF_ERROR(subtree_.Grow(entries, replacement));
    return true;
  }

  bool IsUsed(int entry) { return (subtree_.marks()[entry] & kUsed) != 0; }

  // Plans to add to an object's state the plain values that were saved for the object and that its
  // state lacks. Marks all of the object's entries with kIntrudes.
  absl::Status HandFurtherValues(FlatState::Object& object) {
    for (auto& [entry, rest] : subtree_.keys().Subtree(object.path)) {
      if (subtree_.IsBesideRoot(object.path, entry)) continue;
      subtree_.marks()[entry] |= kIntrudes;
      if ((subtree_.marks()[entry] & (kUsed | kSpare)) != 0 ||
          subtree_.catalog().entries[entry].kind != EntryKind::kValue ||
          (object.remarks.takes_only_own && subtree_.IsOfOthers(entry)) ||
          !HasRoom(object.state, rest)) {
        continue;
      }
      auto& change =
          context_.plan.changes.emplace_back(LoadPlan::Change{&object.state, std::move(rest)});
      SK_RETURN_IF_ERROR(subtree_.TakeValue(entry, change.state));
      // The state did not ask for this value, so the value is no sign that any key has matched.
      subtree_.marks()[entry] &= ~kTaken;
    }
    return absl::OkStatus();
  }

  SavedSubtree& subtree_;
  LoadContext& context_;
  FlatState& flat_;
  std::vector<std::optional<LeafRef>> tied_refs_;
  // Whether `overrides` fills a leaf. Tied leaves use the position of the first of them.
  std::vector<bool> overridden_;
  std::vector<PerRankClaim> claims_;
  // The entries that are cast from a floating type of 8 bits.
  std::vector<int> widened_;
};

// Returns the copy of a per-rank entry that has `key`: the copy of `rank` if that has the key, and
// otherwise the first that has it. Returns -1 if no copy has the key.
int CopyWithKey(const Entry& entry, int rank, int64_t key) {
  const std::vector<int64_t>& keys = entry.copies->keys;
  if (const int own = CopyHeldBy(entry, rank); own >= 0 && keys[own] == key) return own;
  const auto found = std::ranges::find(keys, key);
  return found == keys.end() ? -1 : static_cast<int>(found - keys.begin());
}

absl::Status GrowAllPlain(LoadContext& context, const PerRankClaim& claim, Map& all) {
  for (const auto& [key, entries] : claim.plain) {
    SK_ASSIGN_OR_RETURN(SavedSubtree subtree,
                        SavedSubtree::OfPlain(context, entries, static_cast<int>(key), nullptr));
    SK_RETURN_IF_ERROR(subtree.Grow(subtree.keys().Subtree({}), all[key]));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<FlatState*> PrepareState(SavedSubtree& subtree, State& state, const Path* inside) {
  LoadContext& context = subtree.context();
  const std::function<bool(const Path&)> skip = context.rules.Skipper(inside);
  const auto prepare = [&](const Path& path, Stateful& object) {
    return object.Prepare(SavedFor(subtree, inside, path, skip));
  };
  SK_ASSIGN_OR_RETURN(FlatState flat,
                      FlatState::Make(state, {context.rank, context.world_size, Access::kWrite,
                                              prepare, inside, skip}));
  return &context.plan.states.emplace_back(std::move(flat));
}

absl::StatusOr<Unsettled> Match(SavedSubtree& subtree, FlatState& flat) {
  return Matcher(subtree, flat).Run();
}

absl::Status MatchClaim(LoadContext& context, const PerRankClaim& claim, bool resized) {
  const Entry& saved = context.source.catalog().entries[claim.entry];
  const bool plain = !claim.plain.empty();
  Map& all = context.plan.collections.emplace_back(claim.own, Map()).second;
  if (resized) {
    const std::string change = absl::StrCat(
        "the per-rank value ", Quoted(*claim.path), " was saved by ",
        Counted(plain ? std::ssize(claim.plain) : std::ssize(saved.copies->keys), "rank"), " of ",
        context.source.catalog().world_size, ", and this job of ",
        Counted(context.world_size, "rank"), " has other keys for it");
    std::vector<std::string>& warnings = context.matches.report.warnings;
    switch (claim.own->on_resize()) {
      case OnResize::kError:
        if (!context.rules.Forgives(nullptr, *claim.path)) {
          return absl::FailedPreconditionError(change + ". Give the PerRank an `on_resize` policy");
        }
        [[fallthrough]];
      case OnResize::kSkip:
        warnings.push_back(change + ", so it is not loaded");
        return absl::OkStatus();
      case OnResize::kAll:
        return plain ? GrowAllPlain(context, claim, all)
                     : SavedSubtree::GrowAll(context, claim.entry, all);
      case OnResize::kKeep:
        warnings.push_back(change + ", so it is loaded only where the key was saved");
    }
  }
  const int copy = plain ? -1 : CopyWithKey(saved, context.rank, claim.key);
  if (plain ? !claim.plain.contains(claim.key) : copy < 0) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(
      SavedSubtree subtree,
      plain ? SavedSubtree::OfPlain(context, claim.plain.at(claim.key), context.rank, claim.path)
            : SavedSubtree::OfPerRank(context, context.source.At(claim.entry, copy), claim.path));
  SK_ASSIGN_OR_RETURN(FlatState* const flat, PrepareState(subtree, claim.own->value(), claim.path));
  SK_ASSIGN_OR_RETURN(const Unsettled rest, Match(subtree, *flat));
  SK_RETURN_IF_ERROR(TakeSpare(subtree, rest.spares, std::string(subtree.marks())));
  context.matches.AddUnexpected(subtree.keys(), subtree.marks(), claim.path);
  return absl::OkStatus();
}

}  // namespace shardkeep
