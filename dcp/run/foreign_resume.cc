#include "shardkeep/dcp/run/foreign_resume.h"

#include <algorithm>
#include <array>

#include "shardkeep/storage/run/saved_progress.h"

namespace shardkeep {
namespace {

using Words = std::initializer_list<const char*>;

// The usual names of each kind of part. If a checkpoint has several names of one list, the earliest
// in the list is taken.
constexpr Words kModel = {"model", "state_dict", "model_state_dict",          "model_state",
                          "net",   "module",     "pytorch_model_fsdp_0.model"};
constexpr Words kOptimizer = {"optimizer",
                              "optim",
                              "opt",
                              "optimizer_state_dict",
                              "optim_state_dict",
                              "optimizer_state",
                              "optimizer_states.0",
                              "optimizer_0.optimizer",
                              "optimizer_0"};
constexpr Words kScheduler = {
    "scheduler",       "lr_scheduler",   "sched", "scheduler_state_dict", "lr_scheduler_state_dict",
    "scheduler_state", "lr_schedulers.0"};
constexpr Words kEma = {"ema", "model_ema", "ema_model", "state_dict_ema", "ema_state_dict"};
constexpr Words kScaler = {"scaler", "grad_scaler", "scaler_state_dict"};
constexpr Words kGenerators = {"random_states", "rng", "rng_state", "rng_states"};
constexpr std::array kKinds = {kModel, kOptimizer, kScheduler, kEma, kScaler, kGenerators};
// The names of single random generators, for checkpoints in which each is a part of its own.
constexpr Words kGenerator = {"torch_rng_state", "cuda_rng_state",   "numpy_rng_state",
                              "np_rng_state",    "python_rng_state", "random_rng_state"};
// Other parts that trainers save beside a model's keys.
constexpr Words kBeside = {"dataloader", "data_loader", "loader"};

// Returns whether the model's keys were saved at the root, as the transformers Trainer, Accelerate
// and torchtitan save them, and as weights are published. `has_part` says whether any saved name
// starts with that of the wanted part, such as "model".
bool HasModelAtRoot(const CheckpointReader::Summary& summary, bool has_part) {
  const Catalog& catalog = summary.catalog;
  const auto is_under = [&](Words names) {
    return std::ranges::any_of(catalog.entries, [&](const Entry& entry) {
      return entry.path.size() > 1 && std::ranges::count(names, entry.path[0].name()) > 0;
    });
  };
  if (is_under(kModel)) return false;
  // A transformers model has a submodule named "model", so saved keys such as "model.norm.weight"
  // do not prove that there is a part of that name.
  if (!catalog.quirks.side_parts.empty() || is_under({"train_state"})) return true;
  // An output layer, such as "lm_head", beside the keys "model.*" shows that "model" is such a
  // submodule.
  const bool has_head = std::ranges::any_of(catalog.entries, [&](const Entry& entry) {
    const std::string name = Dotted(entry.path);
    const std::string top = name.substr(0, name.find('.'));
    return summary.format == "hf" ? !IsUsualPart(top) : top == "lm_head";
  });
  return (!has_part || has_head) && std::ranges::all_of(catalog.entries, [](const Entry& entry) {
           return entry.path.size() == 1 && entry.kind == EntryKind::kTensor;
         });
}

// Adds renames that put every saved key under `model`, except the usual other parts, such as an
// optimizer, which keep their names.
void AddRootRenames(const Catalog& catalog, const std::string& model, SavedKeys::Renames& renames) {
  std::set<std::string> kept;
  for (const Entry& entry : catalog.entries) {
    if (entry.path.size() > 1 && !catalog.quirks.IsSidePart(entry.path))
      kept.insert(entry.path[0].Text());
  }
  for (const auto& [saved, wanted] : renames) kept.erase(saved);
  for (const std::string& part : kept) {
    if (IsUsualPart(part)) renames.emplace_back(part, part);
  }
  renames.emplace_back("", model);
}

}  // namespace

bool IsUsualPart(const std::string& name) {
  const auto has = [&](Words words) {
    return std::ranges::count(words, name) + std::ranges::count(words, name + ".") > 0;
  };
  return std::ranges::any_of(kKinds, has) || has(kGenerator) || has(kCounterHolders) ||
         has(kBeside);
}

SavedKeys::Renames MatchParts(const CheckpointReader::Summary& summary,
                              const std::set<std::string>& wanted) {
  const Catalog& catalog = summary.catalog;
  SavedKeys::Renames renames;
  absl::StatusOr<SavedKeys> keys = SavedKeys::Make(catalog);
  const auto is_saved = [&](const std::string& name) {
    return keys.ok() && !keys->SubtreeNamed(name).empty();
  };
  const auto is_free = [&](const std::string& name) {
    return is_saved(name) && !wanted.contains(name.substr(0, name.find('.')));
  };
  const char* model_at_root = nullptr;
  for (const Words kind : kKinds) {
    const auto* part =
        std::ranges::find_if(kind, [&](const char* name) { return wanted.contains(name); });
    if (part == kind.end()) continue;
    if (kind.begin() == kModel.begin() && HasModelAtRoot(summary, is_saved(*part))) {
      model_at_root = *part;
      continue;
    }
    if (is_saved(*part)) continue;
    const size_t before = renames.size();
    for (const std::string holder : kCounterHolders) {
      for (const char* name : kind) {
        if (renames.size() == before && is_free(holder + name))
          renames.emplace_back(holder + name, *part);
      }
    }
    if (renames.size() > before || kind.begin() != kGenerators.begin()) continue;
    for (const char* name : kGenerator) {
      if (is_free(name)) renames.emplace_back(name, Dotted({*part, name}));
    }
  }
  if (model_at_root != nullptr) AddRootRenames(catalog, model_at_root, renames);
  return renames;
}

}  // namespace shardkeep
