// Decides whether a step is to be saved, with the same answer on every rank. Checkpointer::IsDue
// asks the SaveTrigger.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "shardkeep/dcp/checkpointer.h"
#include "shardkeep/dcp/run/signals.h"

namespace shardkeep {

class SaveTrigger {
 public:
  // Returns a trigger for `when`, or InvalidArgument. The trigger catches the signals of `when` for
  // as long as it lives.
  static absl::StatusOr<SaveTrigger> Make(const When& when);

  // Returns the reason to save at `step`, or Due::kNo. Collective if `when` has `every_seconds` or
  // signals and `step` is a multiple of `check_steps`: clocks and signals differ between ranks, so
  // one rank's reason then counts for all.
  absl::StatusOr<Due> Check(int64_t step, const std::shared_ptr<Communicator>& comm,
                            const RunOptions& run);

  // Records that `step` has just been saved or resumed. Restarts the clock of `every_seconds`, and
  // keeps `every_steps` from asking for that step again.
  void Reset(int64_t step);

 private:
  using Clock = std::chrono::steady_clock;

  explicit SaveTrigger(When when) : when_(std::move(when)) {}

  When when_;
  std::unique_ptr<SignalCatcher> catcher_;
  std::optional<int64_t> last_step_;
  Clock::time_point last_time_ = Clock::now();
};

}  // namespace shardkeep
