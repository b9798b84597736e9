// Plain values as the bytes that shard files hold.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/state.h"

namespace shardkeep {

// Refuses what DecodeValue could not read back. `value` must be plain.
absl::StatusOr<std::string> EncodeValue(const State& value);

// Anything but a value is DataLoss.
absl::StatusOr<State> DecodeValue(std::string_view bytes);

}  // namespace shardkeep
