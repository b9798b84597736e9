#include "shardkeep/dcp/load/match/saved_subtree.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/assets.h"

namespace shardkeep {
namespace {

// Returns the node at `path`, and makes the maps, lists and tuples on the way that are not there.
State& Descend(State& root, const Path& path) {
  State* node = &root;
  for (const Key& key : path) {
    if (key.is_position()) {
      if (node->items() == nullptr) {
        *node = key.kind() == Key::Kind::kListIndex ? State(List()) : State(Tuple());
      }
      auto& items =
          node->As<List>() != nullptr ? node->As<List>()->items : node->As<Tuple>()->items;
      items.resize(std::max<size_t>(items.size(), key.number() + 1));
    }
    node = &(*node)[key];
  }
  return *node;
}

absl::Status CheckIsTree(const std::vector<SavedKeys::Below>& entries) {
  PathTree tree;
  absl::Status status;
  for (const auto& [entry, rest] : entries) status.Update(tree.Attach(rest, entry));
  status.Update(tree.Validate());
  return status.ok() ? status : absl::FailedPreconditionError(status.message());
}

// Returns the entries under the dotted `names`, or all entries if `names` is empty, with their
// paths from the root.
absl::StatusOr<std::vector<SavedKeys::Below>> Select(SavedKeys& saved,
                                                     const std::vector<std::string>& names) {
  if (names.empty()) return saved.Subtree({});
  std::set<int> chosen;
  for (const std::string& name : names) {
    const std::vector<SavedKeys::Below> found = saved.SubtreeNamed(name);
    if (found.empty())
      return absl::FailedPreconditionError("nothing is saved under " + Quoted(name));
    for (const SavedKeys::Below& below : found) chosen.insert(below.entry);
  }
  std::vector<SavedKeys::Below> entries;
  for (const int entry : chosen) {
    // The steps down to a chosen name become keys of maps, since a list cannot skip positions.
    size_t kept = 0;
    Path path = *saved.PathOf(entry);
    for (const std::string& name : names) {
      if (const auto rest = StripPrefix(path, name)) kept = std::max(kept, rest->size());
    }
    for (Key& key : std::span(path).first(path.size() - kept)) {
      if (key.is_position()) key = key.number();
    }
    entries.push_back({entry, std::move(path)});
  }
  return entries;
}

}  // namespace

absl::Status LoadContext::JudgeBorrowed() {
  if (!unmarked.empty() && on_differing == OnDiffering::kError) return RefuseDiffering(unmarked);
  if (borrowed.empty()) return absl::OkStatus();
  matches.report.warnings.push_back(absl::StrCat("the ranks saved different contents under ",
                                                 ListSome(borrowed),
                                                 ", and the lowest rank's are loaded"));
  return absl::OkStatus();
}

absl::Status GrowWhole(LoadContext& context, const std::vector<std::string>& names, State& into) {
  into = Map();
  SK_ASSIGN_OR_RETURN(SavedSubtree subtree, SavedSubtree::OfSource(context, "", {}));
  SK_ASSIGN_OR_RETURN(const auto entries, Select(subtree.keys(), names));
  // Without a reserve, the vector would move thousands of large requests again and again.
  const int pieces = context.source.checkpoint() == nullptr ? 1 : subtree.catalog().world_size;
  context.plan.requests.reserve(entries.size() * std::min(pieces, 8));
  if (!entries.empty()) SK_RETURN_IF_ERROR(subtree.Grow(entries, into));
  return context.JudgeBorrowed();
}

absl::StatusOr<SavedSubtree> SavedSubtree::OfSource(LoadContext& context, const std::string& prefix,
                                                    const SavedKeys::Renames& rename) {
  const Catalog& catalog = context.source.catalog();
  SK_ASSIGN_OR_RETURN(SavedKeys keys,
                      SavedKeys::Make(catalog, prefix, rename, context.rules.Skipper(nullptr)));
  for (const std::string& name : keys.idle_renames()) {
    context.matches.report.warnings.push_back(DescribeIdleRename(name));
  }
  return SavedSubtree(context, catalog, std::move(keys), {});
}

absl::StatusOr<SavedSubtree> SavedSubtree::OfPerRank(LoadContext& context, const LeafRef& holder,
                                                     const Path* path) {
  SK_ASSIGN_OR_RETURN(Catalog sub_catalog, context.source.SubtreeOf(holder));
  const Catalog& kept = context.plan.subtrees.emplace_back(std::move(sub_catalog));
  std::vector<LeafRef> stored;
  stored.reserve(kept.entries.size());
  for (int k = 0; k < std::ssize(kept.entries); ++k) stored.push_back(holder.Inside(kept, k));
  return OfSubtree(context, kept, std::move(stored), path);
}

absl::StatusOr<SavedSubtree> SavedSubtree::OfPlain(LoadContext& context,
                                                   const std::vector<SavedKeys::Below>& entries,
                                                   int rank, const Path* path) {
  Catalog& sub_catalog = context.plan.subtrees.emplace_back();
  sub_catalog.quirks.lacks_versions = context.source.catalog().quirks.lacks_versions;
  std::vector<LeafRef> stored;
  for (const auto& [entry, rest] : entries) {
    Entry& leaf = sub_catalog.entries.emplace_back(context.source.catalog().entries[entry]);
    leaf.path = rest;
    leaf.tied_to = -1;
    stored.push_back(context.source.At(entry, std::max(CopyHeldBy(leaf, rank), 0)));
  }
  return OfSubtree(context, sub_catalog, std::move(stored), path);
}

absl::StatusOr<SavedSubtree> SavedSubtree::OfSubtree(LoadContext& context,
                                                     const Catalog& sub_catalog,
                                                     std::vector<LeafRef> stored,
                                                     const Path* path) {
  SK_ASSIGN_OR_RETURN(SavedKeys keys,
                      SavedKeys::Make(sub_catalog, "", {},
                                      path == nullptr ? nullptr : context.rules.Skipper(path)));
  return SavedSubtree(context, sub_catalog, std::move(keys), std::move(stored));
}

absl::StatusOr<int> SavedSubtree::OwnCopyFor(const Entry& saved, const Leaf* into) const {
  const bool same_ranks = context_.world_size == catalog_.world_size && !context_.reading;
  if (!same_ranks && !catalog_.quirks.saves_first_ranks) return -1;
  const Sharding* sharding = into == nullptr ? nullptr : into->sharding;
  const int own =
      OwnCopy(saved, context_.rank, sharding == nullptr ? nullptr : sharding->mesh_layout());
  if (own < 0 || sharding == nullptr || sharding->mesh_layout() != nullptr) return own;

  // A list of boxes, unlike a mesh, does not say who holds the rest of the tensor.
  std::vector<Box> boxes;
  for (const Region& region : into->regions) boxes.push_back(region.box);
  if (boxes.empty() || boxes == std::vector{Box::Whole(saved.shape)}) return own;
  const Layout& layout = saved.copies->layouts[own];
  if (layout.is_whole()) return -1;
  if (layout.table() != nullptr &&
      std::ranges::is_permutation(boxes, layout.table()->BoxesOf(context_.rank))) {
    return own;
  }
  return absl::FailedPreconditionError(
      absl::StrCat("groups of ranks saved different contents under ", Quoted(saved.path),
                   ", and its new layout does not say which group's it wants. Load it as it was "
                   "saved, or on a mesh"));
}

absl::StatusOr<LeafRef> SavedSubtree::Take(int entry, const Leaf* into) {
  marks_[entry] |= kUsed | kTaken;
  if (!stored_.empty()) return stored_[entry];
  const Entry& saved = catalog_.entries[entry];
  if (!saved.differs()) return context_.source.At(entry, 0);
  SK_ASSIGN_OR_RETURN(const int own, OwnCopyFor(saved, into));
  if (own < 0) context_.borrowed.push_back(Quoted(saved.path));
  if (own < 0 && !IsInterchangeable(saved) && (into == nullptr || !into->is_buffer)) {
    context_.unmarked.push_back(Quoted(saved.path));
  }
  return context_.source.At(entry, std::max(own, 0));
}

absl::Status SavedSubtree::TakeValue(int entry, State& into) {
  SK_ASSIGN_OR_RETURN(const LeafRef stored, Take(entry));
  return context_.plan.AddValue(stored, into);
}

bool SavedSubtree::IsBesideRoot(const Path& object, int entry) const {
  const Path& saved = catalog_.entries[entry].path;
  if (!object.empty() || saved.empty()) return false;
  const bool is_added = saved.size() > 1 && (saved[0] == kAssetsKey || saved[0] == kExtrasKey);
  return (is_added || catalog_.quirks.IsSidePart(saved)) && *keys_.PathOf(entry) == saved;
}

bool SavedSubtree::IsOfOthers(int entry) const {
  const std::vector<int>* holders = catalog_.entries[entry].holders.get();
  return holders != nullptr && stored_.empty() && !context_.reading &&
         context_.world_size == catalog_.world_size &&
         !std::ranges::binary_search(*holders, context_.rank);
}

std::vector<SavedKeys::Below> SavedSubtree::Own(std::vector<SavedKeys::Below> entries) const {
  std::erase_if(entries, [&](const SavedKeys::Below& below) { return IsOfOthers(below.entry); });
  return entries;
}

absl::StatusOr<State> SavedSubtree::Tell(int entry) const {
  if (!stored_.empty()) return context_.source.Tell(stored_[entry]);
  SK_ASSIGN_OR_RETURN(const int own, OwnCopyFor(catalog_.entries[entry], nullptr));
  return context_.source.Tell(context_.source.At(entry, std::max(own, 0)));
}

absl::Status SavedSubtree::Grow(const std::vector<SavedKeys::Below>& entries, State& into,
                                bool gather) {
  if (entries.size() > 1 || !entries.at(0).rest.empty()) {
    SK_RETURN_IF_ERROR(Within("the saved keys do not form one tree", CheckIsTree(entries)));
  }
  // Lists move their items as they grow, so the whole tree is made before a leaf is pointed at.
  for (const auto& [entry, rest] : entries) Descend(into, rest);
  for (const auto& [entry, rest] : entries) {
    State& leaf = Descend(into, rest);
    const EntryKind kind = catalog_.entries[entry].kind;
    if (!gather || kind != EntryKind::kTensor) {
      SK_RETURN_IF_ERROR(CheckGrowable(catalog_.entries[entry]));
    }
    SK_RETURN_IF_ERROR(kind == EntryKind::kValue    ? TakeValue(entry, leaf)
                       : kind == EntryKind::kTensor ? GrowTensor(entry, leaf)
                                                    : GrowPerRank(entry, leaf));
  }
  return absl::OkStatus();
}

absl::Status SavedSubtree::CheckGrowable(const Entry& saved) const {
  if (context_.reading) return absl::OkStatus();
  if (saved.kind == EntryKind::kTensor && saved.copies->layouts[0].is_sharded()) {
    return absl::FailedPreconditionError(absl::StrCat(
        Quoted(saved.path), " was saved sharded, and the state has no tensor there to say which ",
        "part each rank wants. Put a DTensor or the optimizer there (OptimizerState in Python), ",
        "or use Read to get all of it"));
  }
  // A conversion changes the world size, and leaves the copies with their ranks.
  const int saved_ranks =
      std::max(catalog_.world_size, saved.copies->layouts.back().lowest_rank() + 1);
  if (saved.kind == EntryKind::kPerRank && context_.world_size != saved_ranks) {
    return absl::FailedPreconditionError(absl::StrCat(
        Quoted(saved.path), " is a per-rank value of a job of ", Counted(saved_ranks, "rank"),
        ", and this job has ", context_.world_size, ". Put a PerRank there to say what to do"));
  }
  return absl::OkStatus();
}

absl::Status SavedSubtree::GrowTensor(int entry, State& into) {
  SK_ASSIGN_OR_RETURN(const LeafRef stored, Take(entry));
  const Entry& saved = *stored.leaf;
  State::Tensor& tensor = grown_[catalog_.StoredAs(entry)];
  if (tensor == nullptr) {
    tensor = context_.backend.Allocate(saved.dtype, saved.shape);
    SK_ASSIGN_OR_RETURN(const View view, tensor->Open(Access::kWrite));
    if (Volume(saved.shape) > 0) {
      const Region whole = Region::Packed(Box::Whole(saved.shape), view.data, view.dtype);
      std::vector<ReadRequest>& requests = context_.plan.requests;
      SK_RETURN_IF_ERROR(context_.reading
                             ? stored.RequestWhole(whole, requests)
                             : stored.Request(whole, context_.world_size > 1, requests));
    }
  }
  into = tensor;
  return absl::OkStatus();
}

absl::Status SavedSubtree::GrowPerRank(int entry, State& into) {
  marks_[entry] |= kUsed | kTaken;
  const Entry& saved = catalog_.entries[entry];
  if (context_.reading) {
    into = PerRank(State());
    return GrowAll(context_, entry, into.As<PerRank>()->all());
  }
  const int copy = CopyHeldBy(saved, context_.rank);
  if (copy < 0) {
    context_.matches.report.warnings.push_back("not every rank saved the per-rank value " +
                                               Quoted(saved.path) + ", and the others get None");
    return absl::OkStatus();
  }
  into = PerRank(State(), saved.copies->keys[copy]);
  return GrowCopy(context_, entry, copy, into.As<PerRank>()->value());
}

absl::Status SavedSubtree::GrowCopy(LoadContext& context, int entry, int copy, State& into) {
  SK_ASSIGN_OR_RETURN(SavedSubtree inner, OfPerRank(context, context.source.At(entry, copy)));
  const std::vector<SavedKeys::Below> entries = inner.keys().Subtree({});
  return entries.empty() ? absl::OkStatus() : inner.Grow(entries, into);
}

absl::Status SavedSubtree::GrowAll(LoadContext& context, int entry, Map& all) {
  const std::vector<int64_t>& keys = context.source.catalog().entries[entry].copies->keys;
  for (int copy = 0; copy < std::ssize(keys); ++copy) {
    if (all.Find(keys[copy]) != nullptr) continue;
    SK_RETURN_IF_ERROR(GrowCopy(context, entry, copy, all[keys[copy]]));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
