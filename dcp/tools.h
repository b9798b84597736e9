// Work on checkpoints that needs no live state: what the shardkeep command does.
//
// These calls are collective, as Save is, and the ranks share the work. Their memory does not grow
// with the size of the tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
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

struct ConvertOptions {
  // The number of ranks that the result is laid out for. By default the source's, or 1.
  std::optional<int> world_size;
  bool overwrite = false;
  std::shared_ptr<Communicator> comm;
  RunOptions run;
};

// Writes a native checkpoint, with the guarantees of Save. Sharded tensors stay sharded along their
// dimension and whole ones stay whole; those of other formats are sharded by rows. Per-rank values
// are kept as they are.
absl::StatusOr<SaveReport> Convert(const Location& source, const Location& destination,
                                   const ConvertOptions& options = {});

}  // namespace shardkeep
