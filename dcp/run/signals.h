// Catches the signals that announce a pre-emption. SaveTrigger owns a SignalCatcher, and asks it
// whether a signal has come.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep {

// Catches signals for as long as it lives. Several catchers may catch one signal, and each sees it.
// The signal's earlier handler is restored when the last of them is destroyed.
class SignalCatcher {
 public:
  // Starts to catch `signals`. Returns InvalidArgument if one of them cannot be caught.
  static absl::StatusOr<std::unique_ptr<SignalCatcher>> Make(const std::vector<int>& signals);

  SignalCatcher(const SignalCatcher&) = delete;
  SignalCatcher& operator=(const SignalCatcher&) = delete;
  ~SignalCatcher();

  // Returns whether one of the signals has arrived since the last call of Take, or since Make.
  bool Take();

 private:
  SignalCatcher() = default;

  std::vector<int> signals_;
  // The sum of the process's counts of `signals_` when the catcher last looked.
  uint64_t seen_ = 0;
};

}  // namespace shardkeep
