// The adapter behind RngState() in adapters.h, which trainers put in a State. Its keys are those of
// the Python package's RngState, so each loads what the other saves.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>

#include <mutex>

#include "shardkeep/dcp/stateful.h"
#include "shardkeep/dcp/torch/adapters.h"

namespace shardkeep {
namespace {

at::Tensor StateOfGenerator(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void SetGenerator(at::Generator generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

c10::Device CurrentGpu() { return {at::kCUDA, at::detail::getCUDAHooks().getCurrentDevice()}; }

// Returns the value under the first of `names` that `states` has and that is not None, or null.
const State* FirstOf(const State& states, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const State* found = states.Find({name});
    if (found != nullptr && found->As<None>() == nullptr) return found;
  }
  return nullptr;
}

class GeneratorState final : public Stateful {
 public:
  // The GPU's state is a plain value, so that a machine without one can load the rest.
  absl::StatusOr<State> Capture() override {
    State states = OfCpu();
    if (at::hasCUDA() && at::detail::getCUDAHooks().hasPrimaryContext(CurrentGpu().index())) {
      const at::Tensor state = StateOfGenerator(at::globalContext().defaultGenerator(CurrentGpu()));
      states["torch_cuda"] =
          Bytes{std::string(static_cast<const char*>(state.const_data_ptr()), state.nbytes())};
    }
    return states;
  }

  // State that another trainer saved has other keys, so Prepare asks for all of it and Restore
  // searches it.
  absl::StatusOr<State> Prepare(const Saved& saved) override {
    return saved.has({"torch_cpu"}) || !saved.has({}) ? OfCpu() : State();
  }

  absl::Status Restore(State loaded) override {
    const State* cpu =
        FirstOf(loaded, {"torch_cpu", "torch", "cpu", "torch_rng_state", "torch_manual_seed"});
    const at::Tensor state = (cpu != nullptr ? *cpu : loaded).tensor();
    if (!state.defined()) {
      return absl::FailedPreconditionError("it has no state of torch's generator");
    }
    SetGenerator(at::detail::getDefaultCPUGenerator(), state);
    const State* gpu =
        FirstOf(loaded, {"torch_cuda", "cuda", "cuda_rng_state", "torch_cuda_manual_seed"});
    if (gpu != nullptr && at::hasCUDA()) RestoreGpu(*gpu);
    return absl::OkStatus();
  }

 private:
  static State OfCpu() {
    return Map{{"torch_cpu", StateOfGenerator(at::detail::getDefaultCPUGenerator())}};
  }

  // Sets the current GPU's generator. Shardkeep saves its state as bytes. Another trainer saves a
  // tensor, or a list with a tensor for each GPU.
  static void RestoreGpu(const State& saved) {
    const c10::Device device = CurrentGpu();
    at::Tensor state = saved.tensor();
    if (const auto* bytes = saved.As<Bytes>()) {
      state = at::from_blob(const_cast<char*>(bytes->data.data()), {std::ssize(bytes->data)},
                            at::kByte);
    } else if (saved.items() != nullptr && device.index() < std::ssize(*saved.items())) {
      state = (*saved.items())[device.index()].tensor();
    }
    if (state.defined()) SetGenerator(at::globalContext().defaultGenerator(device), state);
  }
};

}  // namespace

State RngState() { return PerRank(std::make_shared<GeneratorState>(), OnResize::kKeep); }

}  // namespace shardkeep
