// Streaming a rank's records into shard files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/workers.h"
#include "shardkeep/storage/footer.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

// Some bytes of a record, always whole elements, and where to put them.
struct Fragment {
  const Record* record = nullptr;
  Range bytes;
  std::byte* out = nullptr;
};

// Where the bytes of records come from.
struct Source {
  // Called from several threads at once.
  std::function<absl::Status(std::span<const Fragment>)> fill;
  // Whether `fill` reads files. It then has a buffer of its own, and is asked for more at a time.
  bool reads_files = false;
  // A GPU that `fill` copies from, if any. It is then asked for more at a time, in pinned memory.
  Device* device = nullptr;
};

// Writes and syncs the planned files, and completes their rows of the file table. Every file that
// it created is added to `created`, also when it fails.
absl::Status WriteShards(const Location& folder, uint64_t save_id, std::span<FilePlan> plans,
                         const Source& source, Workers& workers, std::vector<ShardFile>& created);

}  // namespace shardkeep
