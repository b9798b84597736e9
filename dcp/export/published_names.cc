#include "shardkeep/dcp/export/published_names.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/hugging_face/recipe.h"

namespace shardkeep {
namespace {

// The key under which a torch AveragedModel counts the models that it has averaged.
constexpr char kAveragedCount[] = "n_averaged";

// Takes the model out of a wrapper that keeps it under `attribute`, if all tensors lie there, and
// drops kAveragedCount. Returns whether it did.
bool TakeOutOfWrapper(Selection& selection, const char* attribute) {
  std::vector<Entry> entries;
  std::vector<LeafRef> origins;
  std::vector<int> moved_to(selection.origins.size(), -1);
  bool has_tensor = false;
  for (size_t e = 0; e < moved_to.size(); ++e) {
    Entry entry = selection.catalog.entries[e];
    const bool is_tensor = entry.kind == EntryKind::kTensor;
    if (Dotted(entry.path) == kAveragedCount) continue;
    if (std::optional<Path> rest = StripPrefix(entry.path, attribute); rest && !rest->empty()) {
      entry.path = *std::move(rest);
      has_tensor |= is_tensor;
    } else if (is_tensor) {
      return false;
    }
    if (entry.tied_to >= 0) entry.tied_to = moved_to[entry.tied_to];
    moved_to[e] = static_cast<int>(entries.size());
    entries.push_back(std::move(entry));
    origins.push_back(selection.origins[e]);
  }
  if (!has_tensor) return false;
  selection.catalog.entries = std::move(entries);
  selection.origins = std::move(origins);
  return true;
}

std::vector<std::string> TensorNamesIn(const Catalog& catalog) {
  std::vector<std::string> names;
  for (const Entry& entry : catalog.entries) {
    if (entry.kind == EntryKind::kTensor) names.push_back(Dotted(entry.path));
  }
  return names;
}

// Returns whether the tensors are a peft adapter that already has its published names. Any other
// adapter can be written only with a Recipe, which says how to rename its tensors, so other peft
// names are an error.
absl::StatusOr<bool> JudgePeftNames(const Catalog& catalog, bool has_adapter_config,
                                    bool was_published) {
  const std::vector<std::string> names = TensorNamesIn(catalog);
  const auto is_pefts = [](const std::string& name) {
    return name.starts_with("base_model.model.") || name.starts_with("prompt_encoder.default.") ||
           name == "prompt_embeddings";
  };
  const auto is_live = [](const std::string& name) { return absl::StrContains(name, ".default."); };
  const auto found = std::ranges::find_if(names, is_pefts);
  if (found == names.end()) {
    if (!has_adapter_config || was_published) return false;
    return absl::InvalidArgumentError(
        absl::StrCat("the assets, or the folder that is overwritten, have an ", kAdapterConfigName,
                     ", but the tensors are no peft adapter"));
  }
  if (has_adapter_config && std::ranges::none_of(names, is_live) &&
      (was_published || std::ranges::none_of(names, [](const std::string& name) {
         return absl::StrContains(name, ".base_layer.");
       }))) {
    return true;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      Quoted(*found), " is a name within a peft model, which from_pretrained would not find. ",
      "Give the peft model as `assets` to write its adapter, or merge the adapter first"));
}

// Replaces the entries of a selection with the tensors that transformers or peft would save. The
// Recipe says how each of those is made from the live tensors.
class RecipeFollower {
 public:
  RecipeFollower(const Recipe& recipe, Selection& selection)
      : recipe_(recipe), selection_(selection), used_(selection.origins.size(), false) {
    for (int e = 0; e < std::ssize(live()); ++e) {
      if (live()[e].kind == EntryKind::kTensor) numbers_.try_emplace(Dotted(live()[e].path), e);
    }
  }

  absl::Status Run() {
    for (const Recipe::Tensor& tensor : recipe_.tensors) SK_RETURN_IF_ERROR(Add(tensor));
    for (int e = 0; !recipe_.is_adapter && e < std::ssize(live()); ++e) {
      if (!used_[e]) AddWhole(e, live()[e].path);
    }
    selection_.catalog.entries = std::move(entries_);
    selection_.origins = std::move(origins_);
    selection_.excerpts = std::move(excerpts_);
    return absl::OkStatus();
  }

 private:
  const std::vector<Entry>& live() const { return selection_.catalog.entries; }

  int NumberOf(const std::string& name) const {
    const auto found = numbers_.find(name);
    return found == numbers_.end() ? -1 : found->second;
  }

  void AddWhole(int e, Path path) {
    used_[e] = true;
    Entry& entry = entries_.emplace_back(live()[e]);
    entry.path = std::move(path);
    entry.tied_to = -1;
    origins_.push_back(selection_.origins[e]);
  }

  absl::Status Add(const Recipe::Tensor& tensor) {
    if (!tensor.cuts.empty()) return AddCuts(tensor);
    int e = NumberOf(tensor.source);
    if (e < 0 && recipe_.is_adapter) e = NumberOf(tensor.name);
    if (e < 0 && recipe_.is_adapter) return Lacks(tensor, tensor.source);
    if (e < 0) return absl::OkStatus();
    AddWhole(e, Path{Key(tensor.name)});
    const auto first = written_.find(tensor.tied_to);
    if (first != written_.end() && origins_[first->second].IsSameData(origins_.back())) {
      entries_.back().tied_to = first->second;
    } else {
      written_.try_emplace(tensor.name, static_cast<int>(entries_.size()) - 1);
    }
    return absl::OkStatus();
  }

  absl::Status AddCuts(const Recipe::Tensor& tensor) {
    const auto is_there = [&](const Recipe::Cut& cut) { return numbers_.contains(cut.source); };
    if (!recipe_.is_adapter && std::ranges::none_of(tensor.cuts, is_there)) return absl::OkStatus();
    const int first = NumberOf(tensor.cuts[0].source);
    std::vector<Excerpt> excerpts;
    for (const Recipe::Cut& cut : tensor.cuts) {
      const int e = NumberOf(cut.source);
      if (e < 0) return Lacks(tensor, cut.source);
      if (live()[e].shape != cut.source_shape || live()[e].dtype != live()[first].dtype) {
        return absl::FailedPreconditionError(
            absl::StrCat(Quoted(cut.source), " is ", Describe(live()[e]), ", but to make ",
                         Quoted(tensor.name), " for the model in the assets it must be ",
                         Describe(EntryKind::kTensor, live()[first].dtype, cut.source_shape)));
      }
      used_[e] = true;
      excerpts.push_back({selection_.origins[e], cut.from.offset, cut.to, cut.dims});
    }
    AddWhole(first, Path{Key(tensor.name)});
    entries_.back().shape = tensor.shape;
    excerpts_[static_cast<int>(entries_.size()) - 1] = std::move(excerpts);
    return absl::OkStatus();
  }

  static absl::Status Lacks(const Recipe::Tensor& tensor, const std::string& source) {
    return absl::FailedPreconditionError(absl::StrCat(Quoted(tensor.name), " is made of ",
                                                      Quoted(source),
                                                      ", which is not among what is written"));
  }

  const Recipe& recipe_;
  Selection& selection_;
  // About the selection's original entries: whether each has been used, and the position of each
  // tensor by dotted name.
  std::vector<bool> used_;
  absl::flat_hash_map<std::string, int> numbers_;
  // What Run puts into the selection in place of the original entries, origins and excerpts.
  std::vector<Entry> entries_;
  std::vector<LeafRef> origins_;
  absl::flat_hash_map<int, std::vector<Excerpt>> excerpts_;
  // The position in `entries_` of each tensor that is published whole and untied, by its name.
  absl::flat_hash_map<std::string, int> written_;
};

// Refuses a catalog that lacks a tensor which the recipe requires. from_pretrained gives random
// values to what a folder lacks, and only logs that.
absl::Status RefuseIncomplete(const Recipe& recipe, const Catalog& catalog) {
  const std::vector<std::string> names = TensorNamesIn(catalog);
  absl::flat_hash_set<std::string> found(names.begin(), names.end());
  for (const Recipe::Tensor& tensor : recipe.tensors) {
    if (!tensor.tied_to.empty() && found.contains(tensor.name)) found.insert(tensor.tied_to);
  }
  std::vector<std::string> lacking;
  for (const Recipe::Tensor& tensor : recipe.tensors) {
    if (tensor.optional || !tensor.tied_to.empty() || found.contains(tensor.name)) continue;
    lacking.push_back(Quoted(tensor.name));
  }
  if (lacking.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "from_pretrained would give random values to ", ListSome(lacking),
      ", which the config describes and the tensors lack. Choose the model with `prefix` or ",
      "`rename`, undo what has changed its modules, or give the right config as `assets`"));
}

}  // namespace

absl::Status UsePublishedNames(const ExportOptions& options, bool was_published,
                               Selection& selection, Contents& contents) {
  Assets& assets = contents.assets;
  const auto config = assets.find(kConfigName);
  const bool has_adapter_config = assets.contains(kAdapterConfigName);
  const auto is_count = [](const Entry& entry) { return Dotted(entry.path) == kAveragedCount; };
  bool unwraps = config != assets.end() || has_adapter_config ||
                 std::ranges::any_of(selection.catalog.entries, is_count);
  while (unwraps) {
    unwraps = TakeOutOfWrapper(selection, "module") || TakeOutOfWrapper(selection, "_orig_mod");
  }

  Recipe recipe;
  if (const auto text = assets.extract(kRecipeName); !text.empty()) {
    absl::StatusOr<Recipe> parsed = Recipe::Parse(text.mapped());
    SK_RETURN_IF_ERROR(Within("the asset " + Quoted(std::string(kRecipeName)), parsed.status()));
    recipe = *std::move(parsed);
  }
  if (!recipe.refusal.empty()) return absl::UnimplementedError(Printable(recipe.refusal));
  if (recipe.is_adapter) {
    contents.is_adapter = true;
    return RecipeFollower(recipe, selection).Run();
  }
  SK_ASSIGN_OR_RETURN(contents.is_adapter,
                      JudgePeftNames(selection.catalog, has_adapter_config, was_published));
  if (contents.is_adapter || was_published || recipe.tensors.empty()) return absl::OkStatus();

  SK_RETURN_IF_ERROR(RecipeFollower(recipe, selection).Run());
  // Another config may describe another model, and a caller may leave tensors out on purpose.
  contents.loader_makes_ties = config != assets.end() && config->second == recipe.config;
  if (!contents.loader_makes_ties || !options.drop.empty() || !options.parts.empty()) {
    return absl::OkStatus();
  }
  return RefuseIncomplete(recipe, selection.catalog);
}

}  // namespace shardkeep
