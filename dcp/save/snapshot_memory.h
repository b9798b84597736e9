// The memory in which a communicator's background saves keep their copy of the state. It is kept
// from one save to the next, since fresh memory takes several times as long to fill. Staging and
// DeferredCopy fill it, and the Checkpointer has it prepared after a resume.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/dcp/save/device_snapshot.h"
#include "shardkeep/dcp/save/pending_save.h"

namespace shardkeep {

// For one thread at a time.
class SnapshotMemory : public std::enable_shared_from_this<SnapshotMemory> {
 public:
  // Returns the memory of `comm`, which nothing is preparing any more.
  static std::shared_ptr<SnapshotMemory> Of(Communicator& comm);

  // Starts a thread that gets buffers for `bytes` ready, as Resize and Get would, until the next
  // call of Of.
  void Prepare(int64_t bytes, Device* device);

  // Keeps room for `count` buffers, which are pinned for `device` unless that is null.
  void Resize(int64_t count, Device* device);
  // Returns one of those buffers, and allocates it the first time. May be called for several
  // buffers at once.
  absl::StatusOr<const Buffer*> Get(int64_t number);

  DeviceSnapshot& on_gpus() { return on_gpus_; }

  // Frees everything, and the process's idle pinned and GPU buffers too.
  absl::Status Free();

 private:
  std::vector<std::optional<Buffer>> buffers_;
  Device* device_ = nullptr;
  DeviceSnapshot on_gpus_;
  std::shared_ptr<PendingSave> preparing_;
  // A forked child has none of the memory, and must make its own.
  pid_t process_ = 0;
};

// Puts the priority of the calling thread, and of the threads that it starts, below that of the
// process's main thread, so that training comes first.
void YieldToTraining();

}  // namespace shardkeep
