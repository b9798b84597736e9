// Catching the signals that announce a pre-emption.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep {

// Several may catch one signal. The handler that was there before comes back when the last goes.
class SignalCatcher {
 public:
  static absl::StatusOr<std::unique_ptr<SignalCatcher>> Make(const std::vector<int>& signals);

  SignalCatcher(const SignalCatcher&) = delete;
  SignalCatcher& operator=(const SignalCatcher&) = delete;
  ~SignalCatcher();

  // Whether one has come since the last call.
  bool Take();

 private:
  SignalCatcher() = default;

  std::vector<int> signals_;
  uint64_t seen_ = 0;
};

}  // namespace shardkeep
