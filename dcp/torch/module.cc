// The adapter behind Module() in adapters.h, which trainers put in a State. Its state is a map from
// dotted names to the module's parameters and buffers.
#include <torch/nn/module.h>

#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/stateful.h"
#include "shardkeep/dcp/torch/tensor.h"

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

  absl::StatusOr<Remarks> Remark() override {
    return Remarks{.buffers = module_.named_buffers().keys()};
  }

  // There is nothing to restore, because the load has filled the tensors in place.
  absl::Status Restore(State /*loaded*/) override { return absl::OkStatus(); }

 private:
  torch::nn::Module& module_;
  Shardings shardings_;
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

}  // namespace shardkeep
