// The adapter behind Scheduler() in adapters.h, which trainers put in a State. Its state is
// {"last_epoch": 7, "_last_lr": [0.001, ...]}, under the names that Python's schedulers give to
// these two.
#include <torch/optim/schedulers/lr_scheduler.h>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/stateful.h"
#include "shardkeep/dcp/torch/adapters.h"

namespace shardkeep {
namespace {

namespace optim = torch::optim;

// Gives access to a scheduler's step count, which is protected, so that only a subclass may name
// it.
struct StepCount : optim::LRScheduler {
  static unsigned& Of(optim::LRScheduler& scheduler) { return scheduler.*&StepCount::step_count_; }
};

class SchedulerAdapter final : public Stateful {
 public:
  SchedulerAdapter(optim::LRScheduler& scheduler, optim::Optimizer& optimizer)
      : scheduler_(scheduler), optimizer_(optimizer) {}

  absl::StatusOr<State> Capture() override {
    List rates;
    for (const optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      rates.items.emplace_back(group.options().get_lr());
    }
    return State(Map{{"last_epoch", StepCount::Of(scheduler_)}, {"_last_lr", std::move(rates)}});
  }

  // Restores the rates as well as the step count, because LibTorch's schedulers work each rate out
  // from the one before.
  absl::Status Restore(State loaded) override {
    auto& groups = optimizer_.param_groups();
    const std::vector<State>* rates = loaded["_last_lr"].items();
    if (rates == nullptr || rates->size() != groups.size()) {
      return absl::FailedPreconditionError(
          absl::StrCat("the saved learning rates ", ToString(loaded["_last_lr"]), " are not for ",
                       Counted(std::ssize(groups), "parameter group")));
    }
    for (size_t i = 0; i < groups.size(); ++i) {
      double rate = 0;
      SK_RETURN_IF_ERROR(Assign((*rates)[i], rate));
      groups[i].options().set_lr(rate);
    }
    return Assign(loaded["last_epoch"], StepCount::Of(scheduler_));
  }

  bool IsScheduler() const override { return true; }

 private:
  optim::LRScheduler& scheduler_;
  optim::Optimizer& optimizer_;
};

}  // namespace

State Scheduler(optim::LRScheduler& scheduler, optim::Optimizer& optimizer) {
  return std::make_shared<SchedulerAdapter>(scheduler, optimizer);
}

}  // namespace shardkeep
