// Require returns the value of a StatusOr, or throws, so that a benchmark ends at its first error.
// Used by worker.cc and stall_probe.cc.
#pragma once

#include <stdexcept>
#include <utility>

#include "absl/status/statusor.h"

namespace shardkeep::bench {

inline void Require(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Require(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

}  // namespace shardkeep::bench
