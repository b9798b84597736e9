#include "shardkeep/dcp/run/takeover.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "shardkeep/dcp/engine/stored.h"
#include "shardkeep/dcp/pipeline/float_caster.h"
#include "shardkeep/dcp/pipeline/reader.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/storage/formats/other_runs.h"

namespace shardkeep {
namespace {

using Words = std::initializer_list<const char*>;
using Count = absl::StatusOr<std::optional<int64_t>>;

// A greater number in a name is a time.
constexpr int64_t kLargestStep = 999'999'999;

// The first that is saved counts.
constexpr Words kSteps = {"global_step", "global_steps", "iteration", "step", "iter_num", "steps"};
constexpr Words kModel = {"model",       "state_dict", "model_state_dict",
                          "model_state", "net",        "module"};
constexpr Words kOptimizer = {"optimizer",        "optim",          "opt", "optimizer_state_dict",
                              "optim_state_dict", "optimizer_state"};
constexpr Words kScheduler = {
    "scheduler",      "lr_scheduler", "sched", "scheduler_state_dict", "lr_scheduler_state_dict",
    "scheduler_state"};
constexpr Words kEma = {"ema", "model_ema", "ema_model", "state_dict_ema", "ema_state_dict"};
constexpr Words kScaler = {"scaler", "grad_scaler", "scaler_state_dict"};
constexpr Words kGenerators = {"random_states", "rng", "rng_state", "rng_states"};
constexpr std::array kKinds = {kModel, kOptimizer, kScheduler, kEma, kScaler, kGenerators};
// Where each generator is a part of its own.
constexpr Words kGenerator = {"torch_rng_state", "cuda_rng_state",   "numpy_rng_state",
                              "np_rng_state",    "python_rng_state", "random_rng_state"};
// Parts that hold a trainer's counters, and may hold its other small parts too.
constexpr Words kHolders = {"",       "trainer.",  "train_state.", "training_state.",
                            "state.", "metadata.", "extra_state.", "app."};

// An integer, or a tensor of one number.
Count ReadCount(Checkpoint& checkpoint, int entry) {
  const Stored stored = Stored::Of(checkpoint, entry, 0);
  const Entry& leaf = *stored.leaf;
  int64_t count = -1;
  if (leaf.kind == EntryKind::kValue) {
    SK_ASSIGN_OR_RETURN(const std::vector<State> values, ReadValues({stored}));
    if (const auto* number = values[0].As<int64_t>()) count = *number;
  } else if (leaf.kind == EntryKind::kTensor && Volume(leaf.shape) == 1) {
    const bool is_real = IsOrdinaryFloat(leaf.dtype);
    if (!is_real && leaf.dtype != DType::kInt64 && leaf.dtype != DType::kInt32) return std::nullopt;
    double real = 0;
    count = 0;
    std::vector<ReadRequest> requests;
    SK_RETURN_IF_ERROR(stored.RequestElements(
        Box::Whole(leaf.shape), {0, 1}, is_real ? DType::kFloat64 : leaf.dtype,
        is_real ? reinterpret_cast<std::byte*>(&real) : reinterpret_cast<std::byte*>(&count),
        requests));
    const FloatCaster caster;
    SK_RETURN_IF_ERROR(ReadHere(checkpoint, requests, &caster));
    if (is_real) count = std::fabs(real) <= kLargestStep ? std::llround(real) : -1;
  }
  if (count < 0) return std::nullopt;
  return count;
}

Count FindCounter(Checkpoint& checkpoint, SavedKeys& keys, Words names) {
  for (const std::string holder : kHolders) {
    for (const char* name : names) {
      const std::vector<SavedKeys::Below> found = keys.SubtreeNamed(holder + name);
      if (found.size() != 1 || !found[0].rest.empty()) continue;
      SK_ASSIGN_OR_RETURN(const std::optional<int64_t> count,
                          ReadCount(checkpoint, found[0].entry));
      if (count) return count;
    }
  }
  return std::nullopt;
}

Count OptimizerSteps(Checkpoint& checkpoint) {
  const std::vector<Entry>& entries = checkpoint.catalog().entries;
  const auto first = std::ranges::find_if(entries, [](const Entry& entry) {
    const std::string name = Dotted(entry.path);
    return name.ends_with(".step") && name.find(".state.") != std::string::npos;
  });
  if (first == entries.end()) return std::nullopt;
  return ReadCount(checkpoint, static_cast<int>(first - entries.begin()));
}

}  // namespace

absl::StatusOr<Label> GuessLabel(Checkpoint& checkpoint) {
  SK_ASSIGN_OR_RETURN(SavedKeys keys, SavedKeys::Make(checkpoint.catalog()));
  const Progress named = ProgressIn(checkpoint.summary().name).value_or(Progress());
  SK_ASSIGN_OR_RETURN(std::optional<int64_t> step, FindCounter(checkpoint, keys, kSteps));
  if (!step && named.step <= kLargestStep) step = named.step;
  if (!step) {
    SK_ASSIGN_OR_RETURN(step, OptimizerSteps(checkpoint));
  }
  SK_ASSIGN_OR_RETURN(const std::optional<int64_t> epoch, FindCounter(checkpoint, keys, {"epoch"}));
  return Label{step.value_or(0), epoch ? epoch : named.epoch};
}

bool IsUsualPart(const std::string& name) {
  const auto has = [&](Words words) {
    return std::ranges::count(words, name) + std::ranges::count(words, name + ".") > 0;
  };
  return std::ranges::any_of(kKinds, has) || has(kGenerator) || has(kHolders);
}

SavedKeys::Renames MatchParts(const Catalog& catalog, const std::set<std::string>& wanted) {
  SavedKeys::Renames renames;
  absl::StatusOr<SavedKeys> keys = SavedKeys::Make(catalog);
  const auto is_saved = [&](const std::string& name) {
    return keys.ok() && !keys->SubtreeNamed(name).empty();
  };
  const auto is_free = [&](const std::string& name) {
    return is_saved(name) && !wanted.contains(name.substr(0, name.find('.')));
  };
  for (const Words kind : kKinds) {
    const auto* part =
        std::ranges::find_if(kind, [&](const char* name) { return wanted.contains(name); });
    if (part == kind.end() || is_saved(*part)) continue;
    const size_t before = renames.size();
    for (const std::string holder : kHolders) {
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
  return renames;
}

}  // namespace shardkeep
