// Deciding, for all ranks alike, whether a step is to be saved.
#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "shardkeep/dcp/checkpointer.h"
#include "shardkeep/dcp/run/signals.h"

namespace shardkeep {

class SaveTrigger {
 public:
  // Checks `when`, and starts to catch its signals.
  static absl::StatusOr<SaveTrigger> Make(const When& when);

  // Collective if there is a clock or a signal to compare at this step.
  absl::StatusOr<Due> Check(int64_t step, const std::shared_ptr<Communicator>& comm,
                            const RunOptions& run);

  // Notes that a step has been saved or resumed just now.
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
