// Stepped is the smallest Stateful that a deferred save treats as an optimizer: it names one
// parameter that it steps. Used by async_test.cc and gpu_test.cc.
#pragma once

#include <utility>
#include <vector>

#include "shardkeep/dcp/stateful.h"

namespace shardkeep::testing {

struct Stepped final : Stateful {
  Stepped(State::Tensor stepped, State own)
      : parameter(std::move(stepped)), state(std::move(own)) {}

  absl::StatusOr<State> Capture() override { return state; }
  absl::Status Restore(State /*loaded*/) override { return absl::OkStatus(); }
  std::vector<State::Tensor> SteppedParameters() override { return {parameter}; }

  State::Tensor parameter;
  State state;
};

}  // namespace shardkeep::testing
