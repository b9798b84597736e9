// The OptimizerState of LBFGS, for the Optimizer adapter in optimizer.cc. LBFGS keeps vectors that
// span all of its parameters. They are saved in parts, one for each parameter, so that they are
// matched by name like any other state.
#include <torch/optim/lbfgs.h>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/torch/optimizer_state.h"

namespace shardkeep {
namespace {

using torch::optim::LBFGSParamState;

Fields CountersOf(LBFGSParamState& s) {
  return {{"func_evals", &s.func_evals()},
          {"n_iter", &s.n_iter()},
          {"t", &s.t()},
          {"prev_loss", &s.prev_loss()}};
}

// Returns the vectors that span all parameters, by name. `al` is left out: each step writes it
// before reading it.
std::vector<std::pair<std::string, at::Tensor*>> VectorsOf(LBFGSParamState& s) {
  std::vector<std::pair<std::string, at::Tensor*>> vectors = {
      {"d", &s.d()}, {"prev_flat_grad", &s.prev_flat_grad()}};
  for (size_t i = 0; i < s.old_dirs().size(); ++i) {
    vectors.emplace_back(absl::StrCat("old_dirs.", i), &s.old_dirs()[i]);
    vectors.emplace_back(absl::StrCat("old_stps.", i), &s.old_stps().at(i));
  }
  return vectors;
}

// Returns `parameters` with "#2", "#3" and so on after repeated names. A tied parameter that the
// optimizer lists twice has two parts of each vector.
Parameters NamedApart(Parameters parameters) {
  absl::flat_hash_map<std::string, int> seen;
  for (Parameter& parameter : parameters) {
    if (const int count = ++seen[parameter.name]; count > 1)
      absl::StrAppend(&parameter.name, "#", count);
  }
  return parameters;
}

void AddParts(const Parameters& parameters, LBFGSParamState& state, State& out) {
  for (const auto& [name, vector] : VectorsOf(state)) {
    if (!vector->defined()) continue;
    int64_t start = 0;
    for (const Parameter& parameter : parameters) {
      const at::Tensor part = vector->narrow(0, start, parameter.tensor.numel());
      out["state"][parameter.name][name] = parameter.Wrap(part.view(parameter.tensor.sizes()));
      start += parameter.tensor.numel();
    }
  }
}

class LbfgsState final : public OptimizerState {
 public:
  explicit LbfgsState(torch::optim::Optimizer& optimizer) : optimizer_(optimizer) {}

  void Capture(const Parameters& parameters, State& out) override {
    if (parameters.empty()) return;
    const auto found = optimizer_.state().find(parameters[0].tensor.unsafeGetTensorImpl());
    State& shared = out["lbfgs"];
    if (found == optimizer_.state().end()) return;
    auto& state = dynamic_cast<LBFGSParamState&>(*found->second);
    shared = ValuesOf(CountersOf(state));
    if (state.H_diag().defined()) shared["H_diag"] = state.H_diag();
    List ro;
    ro.items.assign(state.ro().begin(), state.ro().end());
    shared["ro"] = std::move(ro);
    AddParts(NamedApart(parameters), state, out);
  }

  void Prepare(const Parameters& listed, const SavedTensors& saved, State& out) override {
    const Parameters parameters = NamedApart(listed);
    fits_ = false;
    if (parameters.empty()) return;
    out["lbfgs"] = None();
    pending_ = LBFGSParamState();
    count_ = parameters.size();
    while (saved.Find(parameters[0], absl::StrCat("old_dirs.", pending_.old_dirs().size())) !=
           nullptr) {
      pending_.old_dirs().emplace_back();
      pending_.old_stps().emplace_back();
    }
    int64_t total = 0;
    for (const Parameter& parameter : parameters) total += parameter.tensor.numel();
    fits_ = true;
    for (const auto& [name, vector] : VectorsOf(pending_)) {
      const auto find = [&](const Parameter& parameter) { return saved.Find(parameter, name); };
      if (std::ranges::none_of(parameters, find)) continue;
      *vector = parameters[0].tensor.detach().new_zeros({total});
      for (const Parameter& parameter : parameters) fits_ &= parameter.Takes(find(parameter));
    }
    AddParts(parameters, pending_, out);
  }

  absl::Status Restore(const Parameters& parameters, State& loaded) override {
    if (!fits_ || parameters.size() != count_) return absl::OkStatus();
    void* const key = parameters[0].tensor.unsafeGetTensorImpl();
    State& shared = loaded["lbfgs"];
    if (shared.As<Map>() == nullptr) {
      optimizer_.state().erase(key);
      return absl::OkStatus();
    }
    SK_RETURN_IF_ERROR(SetFields(CountersOf(pending_), shared));
    pending_.H_diag() = shared["H_diag"].tensor();
    if (const std::vector<State>* ro = shared["ro"].items()) {
      for (const State& item : *ro) pending_.ro().push_back(item.tensor());
    }
    if (pending_.ro().size() != pending_.old_dirs().size()) {
      return absl::FailedPreconditionError("the saved LBFGS history is incomplete");
    }
    optimizer_.state()[key] = std::make_unique<LBFGSParamState>(std::exchange(pending_, {}));
    return absl::OkStatus();
  }

 private:
  torch::optim::Optimizer& optimizer_;
  // The state that Prepare has laid out for `count_` parameters, and whether the saved vectors fit
  // it. Restore installs the state only if they do.
  LBFGSParamState pending_;
  size_t count_ = 0;
  bool fits_ = false;
};

}  // namespace

std::unique_ptr<OptimizerState> MakeLbfgsState(torch::optim::Optimizer& optimizer) {
  if (dynamic_cast<torch::optim::LBFGSOptions*>(&optimizer.defaults()) == nullptr) return nullptr;
  return std::make_unique<LbfgsState>(optimizer);
}

}  // namespace shardkeep
