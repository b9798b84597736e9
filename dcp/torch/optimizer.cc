// The adapter behind Optimizer() in adapters.h, which trainers put in a State. Its state is
//
//   {"state": {name: {"step": 7, "exp_avg": ...}}, "settings": {name: {"lr": ...}}}
//
// Settings are kept for each parameter, not for each group, so that ranks may hold different
// parameters, and a load may have them grouped differently. The adapter also loads the state_dict
// of a Python optimizer, which has "param_groups", and names parameters or goes by their positions.
#include <torch/nn/module.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/torch/optimizer_state.h"

namespace shardkeep {
namespace {

namespace optim = torch::optim;

// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is a member's name.
#define FIELD(name) \
  Field { #name, &o->name() }

Fields SettingsOf(optim::OptimizerOptions& options) {
  const auto adam = [](auto* o) -> Fields {
    return {FIELD(lr), FIELD(betas), FIELD(eps), FIELD(weight_decay), FIELD(amsgrad)};
  };
  if (auto* o = dynamic_cast<optim::AdamOptions*>(&options)) return adam(o);
  if (auto* o = dynamic_cast<optim::AdamWOptions*>(&options)) return adam(o);
  if (auto* o = dynamic_cast<optim::AdagradOptions*>(&options)) {
    return {FIELD(lr), FIELD(lr_decay), FIELD(weight_decay), FIELD(initial_accumulator_value),
            FIELD(eps)};
  }
  if (auto* o = dynamic_cast<optim::RMSpropOptions*>(&options)) {
    return {FIELD(lr),           FIELD(alpha),    FIELD(eps),
            FIELD(weight_decay), FIELD(momentum), FIELD(centered)};
  }
  if (auto* o = dynamic_cast<optim::SGDOptions*>(&options)) {
    return {FIELD(lr), FIELD(momentum), FIELD(dampening), FIELD(weight_decay), FIELD(nesterov)};
  }
  auto* o = &dynamic_cast<optim::LBFGSOptions&>(options);
  return {FIELD(lr),
          FIELD(max_iter),
          FIELD(max_eval),
          FIELD(tolerance_grad),
          FIELD(tolerance_change),
          FIELD(history_size),
          FIELD(line_search_fn)};
}

#undef FIELD

// Returns whether the load has found none of a parameter's settings.
bool IsBlank(const State& settings) {
  const Map* fields = settings.As<Map>();
  return fields == nullptr || std::ranges::all_of(*fields, [](const Map::Item& field) {
           return field.value.As<None>() != nullptr;
         });
}

// Returns whether a tensor was saved under a parameter's position, as in "state.0.exp_avg".
bool IsUnderPosition(const SavedTensor& tensor) {
  int position = 0;
  return tensor.path.size() > 2 && absl::SimpleAtoi(tensor.path[1].Text(), &position);
}

class OptimizerAdapter final : public Stateful {
 public:
  OptimizerAdapter(optim::Optimizer& optimizer, torch::nn::Module& module, Shardings shardings)
      : optimizer_(optimizer),
        module_(module),
        shardings_(std::move(shardings)),
        state_(MakeElementwiseState(optimizer)) {
    if (state_ == nullptr) state_ = MakeLbfgsState(optimizer);
  }

  absl::StatusOr<State> Capture() override {
    SK_RETURN_IF_ERROR(NameParameters());
    State out = Map();
    state_->Capture(parameters_, out);
    AddSettings(ValuesOf, out);
    return out;
  }

  absl::StatusOr<State> Prepare(const Saved& saved) override {
    SK_RETURN_IF_ERROR(NameParameters());
    State out = Map();
    const bool has_groups = saved.has({"param_groups"});
    if (has_groups && std::ranges::any_of(saved.tensors, IsUnderPosition)) NumberParameters();
    // Python saves the state of a tied parameter under each of its names.
    for (Parameter& parameter : parameters_) {
      for (std::string& alias : aliases_[parameter.tensor.unsafeGetTensorImpl()]) {
        if (!saved.has({"settings", parameter.name}) && saved.has({"settings", alias})) {
          std::swap(parameter.name, alias);
        }
      }
    }
    state_->Prepare(parameters_, SavedTensors(saved), out);
    for (const Parameter& parameter : parameters_) {
      const State* own = out.Find({"state", parameter.name});
      for (const std::string& alias : aliases_[parameter.tensor.unsafeGetTensorImpl()]) {
        if (own != nullptr && saved.has({"state", alias})) out["state"][alias] = *own;
      }
    }
    if (has_groups) {
      out["param_groups"] = None();
    } else {
      AddSettings(BlanksFor, out);
    }
    return out;
  }

  absl::Status Restore(State loaded) override {
    if (const State* groups = loaded.Find({"param_groups"});
        groups != nullptr && groups->As<None>() == nullptr) {
      if (groups->items() == nullptr) {
        return absl::UnimplementedError(
            "its `param_groups` were flattened, and load only in Python");
      }
      SK_RETURN_IF_ERROR(SpreadSettings(*groups->items(), loaded["settings"]));
    }
    Parameters known;
    auto parameter = parameters_.begin();
    int empty_groups = 0;
    for (optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      const State* settings =
          group.params().empty() ? &loaded["empty_groups"][empty_groups++] : nullptr;
      const std::string* first = nullptr;
      for (size_t i = 0; i < group.params().size(); ++i, ++parameter) {
        // A load may be told to leave out the settings, or some of them.
        State& own = loaded["settings"][parameter->name];
        const bool has_settings = !IsBlank(own);
        if (has_settings || loaded.Find({"state", parameter->name}) != nullptr)
          known.push_back(*parameter);
        if (!has_settings) continue;
        if (first == nullptr) first = &parameter->name;
        if (settings != nullptr && own.is_plain() && *settings != own) {
          return absl::FailedPreconditionError(
              absl::StrCat(Quoted(*first), " and ", Quoted(parameter->name),
                           " share a group, but were saved with the settings ", ToString(*settings),
                           " and ", ToString(own)));
        }
        settings = &own;
      }
      if (settings != nullptr)
        SK_RETURN_IF_ERROR(SetFields(SettingsOf(group.options()), *settings));
    }
    return state_->Restore(known, loaded);
  }

  std::vector<State::Tensor> SteppedParameters() override {
    std::vector<State::Tensor> tensors;
    tensors.reserve(parameters_.size());
    for (const Parameter& parameter : parameters_) {
      tensors.push_back(*State(parameter.tensor).As<State::Tensor>());
    }
    return tensors;
  }

 private:
  // Fills `parameters_`, in the order of the optimizer's groups, and `aliases_`. A tied parameter
  // goes by its first name in the module.
  absl::Status NameParameters() {
    if (state_ == nullptr) {
      return absl::UnimplementedError(
          "the optimizer is not one of LibTorch's. Implement Stateful to save it");
    }
    SK_RETURN_IF_ERROR(CheckShardings(module_, shardings_));
    absl::flat_hash_map<const void*, std::string> names;
    aliases_.clear();
    for (const auto& item : module_.named_parameters()) {
      const void* tensor = item.value().unsafeGetTensorImpl();
      if (!names.try_emplace(tensor, item.key()).second) aliases_[tensor].push_back(item.key());
    }
    parameters_.clear();
    for (const optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      for (const at::Tensor& tensor : group.params()) {
        const auto name = names.find(tensor.unsafeGetTensorImpl());
        if (name == names.end()) {
          return absl::InvalidArgumentError(absl::StrCat(
              "parameter ", parameters_.size(), " of the optimizer is no parameter of the module"));
        }
        const auto sharding = shardings_.find(name->second);
        parameters_.push_back(
            {name->second, tensor, sharding == shardings_.end() ? nullptr : &sharding->second});
      }
    }
    return absl::OkStatus();
  }

  void NumberParameters() {
    for (size_t i = 0; i < parameters_.size(); ++i) parameters_[i].name = absl::StrCat(i);
  }

  // Gives each parameter the settings of its saved group.
  absl::Status SpreadSettings(const std::vector<State>& groups, State& settings) {
    size_t positions = 0;
    for (const State& group : groups) {
      const State* members = group.Find({"params"});
      if (members == nullptr || members->items() == nullptr) continue;
      Map values;
      for (const auto& [key, value] : *group.As<Map>()) {
        if (key != "params" && key != "param_names") values[key] = value;
      }
      for (const State& member : *members->items()) {
        if (const auto* name = member.As<std::string>()) {
          settings[*name] = values;
        } else if (positions++ < parameters_.size()) {
          settings[parameters_[positions - 1].name] = values;
        }
      }
    }
    if (positions == 0 || positions == parameters_.size()) return absl::OkStatus();
    return absl::FailedPreconditionError(absl::StrCat("it was saved by position, with ", positions,
                                                      " parameters, and has ", parameters_.size()));
  }

  void AddSettings(Map (*describe)(const Fields&), State& out) {
    auto parameter = parameters_.begin();
    int empty_groups = 0;
    for (optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      const Map settings = describe(SettingsOf(group.options()));
      if (group.params().empty()) out["empty_groups"][empty_groups++] = settings;
      for (size_t i = 0; i < group.params().size(); ++i)
        out["settings"][(parameter++)->name] = settings;
    }
  }

  optim::Optimizer& optimizer_;
  torch::nn::Module& module_;
  Shardings shardings_;
  std::unique_ptr<OptimizerState> state_;
  Parameters parameters_;
  // The other names of each tied parameter.
  absl::flat_hash_map<const void*, std::vector<std::string>> aliases_;
};

}  // namespace

State Optimizer(optim::Optimizer& optimizer, torch::nn::Module& module, Shardings shardings) {
  return std::make_shared<OptimizerAdapter>(optimizer, module, std::move(shardings));
}

}  // namespace shardkeep
