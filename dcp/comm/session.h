// Session: what the engine keeps on a communicator from one call to the next, such as cached plans
// and background saves. Channel, Operation, dcp/save/, dcp/exchange/ and LiveState reach it through
// Communicator::session().
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "shardkeep/dcp/communicator.h"

namespace shardkeep {

struct Background;
class Device;
class PendingSave;
struct SavePlan;
class SnapshotMemory;

// A shared_ptr behind a mutex, for pointers that are also used outside of operations, and so
// perhaps by two threads at once.
template <typename T>
class SharedSlot {
 public:
  std::shared_ptr<T> Get() const {
    const std::scoped_lock lock(mutex_);
    return value_;
  }
  void Set(std::shared_ptr<T> value) {
    const std::scoped_lock lock(mutex_);
    value_.swap(value);
  }

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<T> value_;
};

struct Session {
  // Whether an operation is running. A communicator serves one call at a time.
  std::atomic<bool> busy = false;
  // The number of the latest operation. Calls are numbered so that a late message of one is not
  // taken for a message of the next.
  uint64_t operations = 0;
  // Messages that have arrived for calls that this rank has not begun yet.
  std::vector<Communicator::Message> early;
  // The cached plans of the last save, and of the last state that was gathered, resharded or
  // exported. Null until there has been one.
  std::shared_ptr<SavePlan> save_plan;
  std::shared_ptr<SavePlan> live_plan;

  // The sockets and the memory that background saves reuse. Null until they are first needed.
  SharedSlot<Background> background;
  SharedSlot<SnapshotMemory> snapshot_memory;
  // About how many bytes this rank would write in a save of the state that it has last loaded, and
  // a GPU of that state, or null.
  int64_t loaded_share = 0;
  Device* loaded_device = nullptr;
  // The latest save on this communicator, if it is a background save. Null otherwise.
  SharedSlot<PendingSave> last_save;
  // The last background save that no Checkpointer made. Each Checkpointer has a slot of its own.
  SharedSlot<PendingSave> last_plain_save;

  // The transport between the ranks' GPUs. Null until an exchange needs it or BorrowNccl supplies
  // it, and again after it has failed or has been released.
  std::unique_ptr<Transport> device_transport;
  // Whether `device_transport` uses the NCCL communicator that the caller gave to BorrowNccl.
  bool borrowed_transport = false;
  // How many gathers, scatters and reshards there have been since the last FinishSaves.
  int64_t transfers = 0;

  // Ends Shardkeep's own NCCL communicator, which takes much of a GPU's memory, unless the job
  // makes one transfer after another and so is likely to need it again.
  void ReleaseIdleTransport() {
    if (!borrowed_transport && transfers < 2) device_transport.reset();
  }

  // Waits for the saves in the background. A communicator calls this, if it is set, before its
  // background transport stops working, as MPI's does in MPI_Finalize.
  std::function<void()> await_saves;

  // The owners of memory that an aborted transport may still touch.
  std::vector<std::shared_ptr<const void>> retained;
};

}  // namespace shardkeep
