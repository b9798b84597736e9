// Breaking off a thread's waits, as for Ctrl-C.
#pragma once

#include <chrono>
#include <functional>

#include "absl/status/status.h"

namespace shardkeep {

// While one lives, its thread asks `interrupted` now and then whenever it waits for other ranks,
// for workers or for a background save. After a yes, those waits end as if a deadline had passed. A
// null function hides the scopes around it.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> interrupted);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

  // DeadlineExceeded if this thread has been interrupted.
  static absl::Status Check();
  // Whether it can be.
  static bool IsActive();

  static constexpr std::chrono::milliseconds kInterval{50};

 private:
  InterruptScope* outer_;
  std::function<bool()> interrupted_;
  std::chrono::steady_clock::time_point asked_ = std::chrono::steady_clock::now();
  bool answer_ = false;
};

}  // namespace shardkeep
