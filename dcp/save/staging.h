// Staging copies the bytes that a rank will write into Shardkeep's own buffers, so that the caller
// may change its tensors while the files are written. Background saves (save_async.cc) use it.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "shardkeep/dcp/pipeline/writer.h"
#include "shardkeep/dcp/save/snapshot_memory.h"

namespace shardkeep {

// Assigns buffers to the tasks of a FileWriter, and fills them. Each buffer becomes 4 MiB of a
// shard file, and is written as it is.
class Staging {
 public:
  // Some of the writer's tasks, by number. The urgent group has the tasks with a record that must
  // be read before the save's call returns, and the deferred group has the rest.
  struct Group {
    // `held` are the tasks that get a buffer. `excess` are those that the memory limit leaves no
    // buffer for, which must be written straight from the caller's tensors.
    std::vector<int64_t> held;
    std::vector<int64_t> excess;
  };

  // Divides the writer's tasks into the two groups, and copies nothing yet. The buffers take at
  // most `limit` bytes, and go to urgent tasks first. A task that has a place in its file's memory
  // needs no buffer. `device` is a GPU to pin them for, or null.
  // `writer` and `memory` must outlive this object.
  Staging(FileWriter& writer, absl::FunctionRef<bool(const Record&)> is_urgent,
          std::optional<int64_t> limit, Device* device, SnapshotMemory& memory);

  const Group& urgent() const { return urgent_; }
  const Group& deferred() const { return deferred_; }
  // Returns the held tasks of both groups, in increasing order.
  std::vector<int64_t> Held() const;

  // Fills the buffers of the held tasks of `group`, which must be urgent() or deferred().
  absl::Status Copy(const Group& group, Workers& workers);

 private:
  absl::StatusOr<Buffer> BufferOf(int64_t task);

  FileWriter& writer_;
  Device* device_;
  SnapshotMemory& memory_;
  Group urgent_;
  Group deferred_;
  // For each task, the number of its buffer in `memory_`, or -1.
  std::vector<int64_t> buffer_of_;
};

}  // namespace shardkeep
