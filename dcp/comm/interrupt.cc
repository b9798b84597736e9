#include "shardkeep/dcp/comm/interrupt.h"

#include <utility>

namespace shardkeep {
namespace {

thread_local InterruptScope* innermost = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<bool()> interrupted)
    : outer_(std::exchange(innermost, this)), interrupted_(std::move(interrupted)) {}

InterruptScope::~InterruptScope() { innermost = outer_; }

bool InterruptScope::IsActive() { return innermost != nullptr && innermost->interrupted_; }

absl::Status InterruptScope::Check() {
  if (!IsActive()) return absl::OkStatus();
  InterruptScope& scope = *innermost;
  if (const auto now = std::chrono::steady_clock::now();
      !scope.answer_ && now - scope.asked_ >= kInterval) {
    scope.asked_ = now;
    scope.answer_ = scope.interrupted_();
  }
  return scope.answer_ ? absl::DeadlineExceededError("interrupted") : absl::OkStatus();
}

}  // namespace shardkeep
