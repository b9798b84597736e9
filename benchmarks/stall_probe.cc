#include "stall_probe.h"

#include <torch/cuda.h>
#include <torch/nn/module.h>
#include <torch/optim/adamw.h>
#include <torch/utils.h>

#include <atomic>
#include <ctime>
#include <thread>

#include "absl/strings/str_replace.h"
#include "require.h"
#include "shardkeep/shardkeep.h"
#include "shardkeep/storage/posix_store.h"

namespace shardkeep::bench {
namespace {

using namespace std::chrono_literals;

template <typename Body>
double Time(Body body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double ProcessorSeconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

// Wraps the tensors of the `dense` workload in the module and the AdamW that a trainer would have.
struct Trainer {
  explicit Trainer(const State& flat) {
    std::vector<std::string> names;
    for (const auto& [key, value] : *flat.As<Map>()) {
      if (!key.name().starts_with("model.")) continue;
      names.push_back(key.name().substr(key.name().find('.')));
      const std::string name = absl::StrReplaceAll(key.name(), {{".", "_"}});
      module.register_parameter(name, value.tensor().detach());
      shardings.emplace(name, value.As<DTensor>()->sharding());
    }
    const std::vector<at::Tensor> parameters = module.parameters();
    adamw = std::make_unique<torch::optim::AdamW>(parameters);
    for (size_t i = 0; i < names.size(); ++i) {
      auto moments = std::make_unique<torch::optim::AdamWParamState>();
      moments->exp_avg(flat.Find({"exp_avg" + names[i]})->tensor());
      moments->exp_avg_sq(flat.Find({"exp_avg_sq" + names[i]})->tensor());
      adamw->state()[parameters[i].unsafeGetTensorImpl()] = std::move(moments);
    }
    state = Map{{"model", Module(module, shardings)},
                {"optimizer", Optimizer(*adamw, module, shardings)},
                {"rng", RngState()}};
  }

  torch::nn::Module module;
  Shardings shardings;
  std::unique_ptr<torch::optim::AdamW> adamw;
  State state;
};

}  // namespace

struct StallProbe::Parts {
  double Copy() {
    std::vector<at::Tensor> locals;
    for (const auto& [key, value] : *state.As<Map>()) locals.push_back(value.tensor());
    const bool on_gpu = locals[0].is_cuda();
    for (size_t i = copies.size(); i < locals.size(); ++i) {
      copies.push_back(
          torch::zeros(locals[i].sizes(), torch::TensorOptions().pinned_memory(on_gpu)));
    }
    return Time([&] {
      for (size_t i = 0; i < locals.size(); ++i) {
        if (on_gpu) {
          copies[i].copy_(locals[i], /*non_blocking=*/true);
        } else {
          std::memcpy(copies[i].data_ptr(), locals[i].const_data_ptr(), locals[i].nbytes());
        }
      }
      if (on_gpu) torch::cuda::synchronize();
    });
  }

  double Start(const Location& location, bool deferred) {
    if (deferred && trainer == nullptr) trainer = std::make_unique<Trainer>(state);
    return Time([&] {
      handle =
          Require(SaveAsync(deferred ? trainer->state : state, location, {.deferred = deferred}));
    });
  }

  // Imitates a training step: about 20 ms of work for one core.
  void Step() const {
    const torch::Tensor product = torch::relu(inputs.mm(weights)).mm(weights);
    product.sum().item<float>();
  }

  // Returns the mean time of a step. Takes steps for as long as the save runs, or for a second if
  // no save is running.
  double Train() const {
    const bool saving = !handle.Done();
    double total = 0;
    int steps = 0;
    for (; saving ? steps == 0 || !handle.Done() : total < 1; ++steps)
      total += Time([&] { Step(); });
    return total / steps;
  }

  // Returns the share of a core that this rank uses while rank 0's sync is held up.
  double Idle(const std::string& path) {
    std::atomic<bool> held = true;
    std::atomic<bool> written = false;
    const bool holds = Require(Communicator::Default())->rank() == 0;
    const auto hold = [&](std::string_view call, const std::string& file) {
      if (call != "fsync" || !file.ends_with(".shard")) return 0;
      written = true;
      written.notify_all();
      if (holds) held.wait(true);
      return 0;
    };
    Start({MakePosixStore({.intercept = hold}), path}, false);
    written.wait(false);
    std::this_thread::sleep_for(2s);
    const double before = ProcessorSeconds();
    const double seconds = Time([] { std::this_thread::sleep_for(3s); });
    const double used = ProcessorSeconds() - before;
    // Keep the sync held up until the other ranks have measured too.
    std::this_thread::sleep_for(2s);
    held = false;
    held.notify_all();
    Require(handle.Result());
    return used / seconds;
  }

  State state;
  std::unique_ptr<Trainer> trainer;
  std::vector<at::Tensor> copies;
  SaveHandle handle{nullptr};
  torch::Tensor weights = torch::rand({768, 768});
  torch::Tensor inputs = torch::rand({512, 768});
};

StallProbe::StallProbe(State state) : parts_(std::make_unique<Parts>(Parts{std::move(state)})) {}
StallProbe::~StallProbe() = default;

double StallProbe::Run(const std::vector<std::string>& words) {
  const std::string& command = words.at(0);
  if (command == "copy") return parts_->Copy();
  if (command == "start") return parts_->Start(words.at(1), words.at(2) == "deferred");
  if (command == "finish") return Time([&] { Require(parts_->handle.Result()); });
  if (command == "train") return parts_->Train();
  if (command == "idle") return parts_->Idle(words.at(1));
  throw std::runtime_error("unknown command");
}

}  // namespace shardkeep::bench
