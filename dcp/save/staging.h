// Copying what a rank writes into memory of Shardkeep's, so that the caller's tensors are free.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "shardkeep/dcp/pipeline/writer.h"

namespace shardkeep {

// Kept from one save to the next, since new memory takes several times as long to fill.
struct SnapshotMemory {
  std::vector<std::optional<Buffer>> buffers;
  bool pinned = false;
};

// Each buffer becomes 4 MiB of a shard file, and is written as it is.
class Staging {
 public:
  // The tasks of a writer. Urgent ones have a record that the caller waits for.
  struct Group {
    // Those that get a buffer, and those that the limit leaves none for.
    std::vector<int64_t> held;
    std::vector<int64_t> excess;
  };

  Staging(FileWriter& writer, absl::FunctionRef<bool(const Record&)> is_urgent,
          std::optional<int64_t> limit, Device* device, SnapshotMemory& memory);

  const Group& urgent() const { return urgent_; }
  const Group& deferred() const { return deferred_; }
  // Those of both, in order.
  std::vector<int64_t> Held() const;

  // Fills the buffers of one of the two.
  absl::Status Copy(const Group& group, Workers& workers);

 private:
  FileWriter& writer_;
  Device* device_;
  SnapshotMemory& memory_;
  Group urgent_;
  Group deferred_;
};

}  // namespace shardkeep
