// Measuring the phases of a call.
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

  // Ends the current phase.
  void Enter(std::string name) {
    EndPhase();
    const auto offset = std::chrono::duration_cast<Wall::duration>(entered_ - start_);
    phases_.push_back({std::move(name), wall_start_ + offset});
  }

  // Notes that the caller goes on from here. Only the first time counts.
  void Unblock() {
    if (blocked_ < 0) blocked_ = Seconds(Clock::now() - start_);
  }

  // Sets all but the bytes.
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
  double blocked_ = -1;
};

}  // namespace shardkeep
