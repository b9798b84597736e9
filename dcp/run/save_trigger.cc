#include "shardkeep/dcp/run/save_trigger.h"

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/operation.h"

namespace shardkeep {

absl::StatusOr<SaveTrigger> SaveTrigger::Make(const When& when) {
  if (when.every_steps.value_or(1) < 1 || when.check_steps < 1 ||
      !(when.every_seconds.value_or(1) > 0)) {
    return absl::InvalidArgumentError(
        "`every_steps`, `every_seconds` and `check_steps` must be positive");
  }
  SaveTrigger trigger(when);
  SK_ASSIGN_OR_RETURN(trigger.catcher_, SignalCatcher::Make(when.signals));
  return trigger;
}

absl::StatusOr<Due> SaveTrigger::Check(int64_t step, const std::shared_ptr<Communicator>& comm,
                                       const RunOptions& run) {
  const bool by_steps = when_.every_steps && step % *when_.every_steps == 0 && step != last_step_;
  Due due = by_steps ? Due::kSteps : Due::kNo;
  if ((!when_.every_seconds && when_.signals.empty()) || step % when_.check_steps != 0) return due;

  const std::chrono::duration<double> elapsed = Clock::now() - last_time_;
  if (when_.every_seconds && elapsed.count() >= *when_.every_seconds) due = Due::kSeconds;
  if (catcher_->Take()) due = Due::kSignal;
  if (comm->size() == 1) return due;
  const auto agree = [&](Operation& operation) {
    return operation.AgreeOnGreatest("IsDue", {{"the step", absl::StrCat(step)}},
                                     static_cast<int64_t>(due));
  };
  SK_ASSIGN_OR_RETURN(const int64_t greatest, Operation::RunWithResult<int64_t>(comm, run, agree));
  return static_cast<Due>(greatest);
}

void SaveTrigger::Reset(int64_t step) {
  last_step_ = step;
  last_time_ = Clock::now();
}

}  // namespace shardkeep
