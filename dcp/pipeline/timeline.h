// Measuring the phases of a call, for the Timing in its report. Saves, loads and exports each keep
// a Timeline.
#pragma once

#include <chrono>
#include <string>
#include <utility>

#include "shardkeep/dcp/options.h"

namespace shardkeep {

class Timeline {
 public:
  explicit Timeline(std::string first_phase) {
    phases_.push_back({std::move(first_phase), wall_start_});
  }

  // Ends the current phase, and begins one called `name`.
  void Enter(std::string name) {
    EndPhase();
    const auto offset = std::chrono::duration_cast<Wall::duration>(entered_ - start_);
    phases_.push_back({std::move(name), wall_start_ + offset});
  }

  // Records that the caller stops being blocked here, while the work goes on in the background.
  // Only the first call counts.
  void Unblock() {
    if (blocked_ < 0) blocked_ = Seconds(Clock::now() - start_);
  }

  // Ends the current phase, and sets every field of `timing` but `job_bytes`.
  void Finish(Timing& timing) {
    EndPhase();
    timing.phases = phases_;
    timing.seconds = Seconds(entered_ - start_);
    timing.blocked_seconds = blocked_ < 0 ? timing.seconds : blocked_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Wall = std::chrono::system_clock;

  static double Seconds(std::chrono::duration<double> duration) { return duration.count(); }

  void EndPhase() {
    const Clock::time_point now = Clock::now();
    phases_.back().seconds += Seconds(now - entered_);
    entered_ = now;
  }

  Clock::time_point start_ = Clock::now();
  Wall::time_point wall_start_ = Wall::now();
  Clock::time_point entered_ = start_;
  std::vector<Phase> phases_;
  // The seconds from the start until Unblock. Negative until Unblock is called.
  double blocked_ = -1;
};

}  // namespace shardkeep
