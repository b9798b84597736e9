// The Module and RngState adapters.
#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/module.h>

#include <mutex>

#include "shardkeep/dcp/stateful.h"
#include "shardkeep/dcp/torch/tensor.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"

namespace shardkeep {
namespace {

class ModuleState final : public Stateful {
 public:
  ModuleState(torch::nn::Module& module, Shardings shardings)
      : module_(module), shardings_(std::move(shardings)) {}

  absl::StatusOr<State> Capture() override {
    SK_RETURN_IF_ERROR(CheckShardings(module_, shardings_));
    Map tensors;
    for (const auto& named : {module_.named_parameters(), module_.named_buffers()}) {
      for (const auto& item : named) {
        if (!item.value().defined()) continue;
        const auto sharding = shardings_.find(item.key());
        tensors[item.key()] = sharding == shardings_.end()
                                  ? State(item.value())
                                  : DTensor(item.value(), sharding->second);
      }
    }
    return State(std::move(tensors));
  }

  // The tensors were filled in place.
  absl::Status Restore(State /*loaded*/) override { return absl::OkStatus(); }

 private:
  torch::nn::Module& module_;
  Shardings shardings_;
};

class GeneratorState final : public Stateful {
 public:
  absl::StatusOr<State> Capture() override {
    const std::scoped_lock lock(generator_.mutex());
    return State(Map{{"torch_cpu", generator_.get_state()}});
  }

  // Another trainer's state is taken whole, and searched.
  absl::StatusOr<State> Prepare(const Saved& saved) override {
    return saved.has({"torch_cpu"}) || !saved.has({}) ? Capture() : State();
  }

  absl::Status Restore(State loaded) override {
    at::Tensor state = loaded.tensor();
    for (const char* name : {"torch_cpu", "torch", "cpu", "torch_rng_state", "torch_manual_seed"}) {
      const State* found = loaded.Find({name});
      if (!state.defined() && found != nullptr) state = found->tensor();
    }
    if (!state.defined())
      return absl::FailedPreconditionError("it has no state of torch's generator");
    const std::scoped_lock lock(generator_.mutex());
    generator_.set_state(state);
    return absl::OkStatus();
  }

 private:
  at::Generator generator_ = at::detail::getDefaultCPUGenerator();
};

}  // namespace

absl::Status CheckShardings(const torch::nn::Module& module, const Shardings& shardings) {
  if (shardings.empty()) return absl::OkStatus();
  const auto parameters = module.named_parameters();
  const auto buffers = module.named_buffers();
  for (const auto& [name, sharding] : shardings) {
    if (parameters.contains(name) || buffers.contains(name)) continue;
    return absl::InvalidArgumentError("there is a sharding for " + Quoted(name) +
                                      ", which is no parameter or buffer of the module");
  }
  return absl::OkStatus();
}

State Module(torch::nn::Module& module, Shardings shardings) {
  return std::make_shared<ModuleState>(module, std::move(shardings));
}

State RngState() { return PerRank(std::make_shared<GeneratorState>(), OnResize::kKeep); }

}  // namespace shardkeep
