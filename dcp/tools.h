// Checking and comparing checkpoints, with no live state. The commands `shardkeep verify` and
// `shardkeep diff` and the Python package call these functions.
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
  // The ranks that share the work. Null means Communicator::Default().
  std::shared_ptr<Communicator> comm;
  RunOptions run;
};

struct VerifyReport {
  // How many files the checkpoint has, and their size in bytes.
  int64_t files = 0;
  int64_t bytes = 0;
  // Whether the format has checksums. False for safetensors and the legacy form of torch.save,
  // where only the structure can be checked.
  bool has_checksums = false;
  // The first fault of each damaged file. Empty means that the checkpoint is sound.
  std::vector<std::string> damage;
};

// Collective. Reads every byte of a checkpoint from the store, and checks it. Damaged files are
// listed in the report, but a damaged index is an error, DataLoss.
absl::StatusOr<VerifyReport> Verify(const Location& location, const ToolOptions& options = {});

// A key at which two checkpoints differ.
struct Difference {
  std::string key;
  // How the checkpoints differ, such as "only in the first" or "first differs at [0, 3]".
  std::string detail;
};

struct DiffReport {
  // The number of keys that both checkpoints have.
  int64_t compared = 0;
  std::vector<Difference> differences;
};

// Collective. Compares the keys, types, shapes and bits of two checkpoints, whatever their formats
// and layouts. The checkpoints are equal if the report has no differences.
absl::StatusOr<DiffReport> Diff(const Location& first, const Location& second,
                                const ToolOptions& options = {});

}  // namespace shardkeep
