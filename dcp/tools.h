// Checking and comparing checkpoints, with no live state.
//
// These calls are collective, as Save is, and the ranks share the work. Their memory does not grow
// with the size of the tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/options.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

struct ToolOptions {
  std::shared_ptr<Communicator> comm;
  RunOptions run;
};

struct VerifyReport {
  int64_t files = 0;
  int64_t bytes = 0;
  // False for safetensors and the legacy form of torch.save, where only the structure can be
  // checked.
  bool has_checksums = false;
  // The first fault of each damaged file. None means that the checkpoint is sound.
  std::vector<std::string> damage;
};

// Reads every byte from the store. A damaged index is an error, DataLoss.
absl::StatusOr<VerifyReport> Verify(const Location& location, const ToolOptions& options = {});

struct Difference {
  std::string key;
  // Such as "only in the first" or "first differs at [0, 3]".
  std::string detail;
};

struct DiffReport {
  // Keys that both have.
  int64_t compared = 0;
  std::vector<Difference> differences;
};

// Compares keys, types, shapes and bits, whatever the formats and layouts.
absl::StatusOr<DiffReport> Diff(const Location& first, const Location& second,
                                const ToolOptions& options = {});

}  // namespace shardkeep
