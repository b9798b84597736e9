// The least that a deferred save takes for an optimizer.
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
