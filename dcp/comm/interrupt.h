// Lets an event such as Ctrl-C end a thread's waits. The Python binding opens an InterruptScope
// around its calls into the engine, and Channel and PendingSave check it while they wait.
#pragma once

#include <chrono>
#include <functional>

#include "absl/status/status.h"

namespace shardkeep {

// While a scope lives, the thread that made it calls `interrupted` now and then whenever it waits
// for other ranks, for workers or for a background save. Once `interrupted` has returned true,
// those waits end as if a deadline had passed.
//
// Scopes nest, and only the innermost counts. A scope with a null function therefore keeps the
// thread from being interrupted.
class InterruptScope {
 public:
  explicit InterruptScope(std::function<bool()> interrupted);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

  // Returns DeadlineExceeded if this thread has been interrupted, and otherwise OK.
  static absl::Status Check();
  // Returns whether this thread can be interrupted: its innermost scope has a function.
  static bool IsActive();

  // The shortest time between two calls of a scope's function.
  static constexpr std::chrono::milliseconds kInterval{50};

 private:
  InterruptScope* outer_;
  std::function<bool()> interrupted_;
  std::chrono::steady_clock::time_point asked_ = std::chrono::steady_clock::now();
  bool answer_ = false;
};

}  // namespace shardkeep
