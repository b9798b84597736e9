// What a communicator remembers between calls.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "shardkeep/dcp/communicator.h"

namespace shardkeep {

struct Background;
class PendingSave;
struct SavePlan;

// A pointer that is also used outside of operations, and so perhaps by two threads.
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
  std::atomic<bool> busy = false;
  // Calls are numbered, so that a late message of one is not taken for a message of the next.
  uint64_t operations = 0;
  // Messages of calls that this rank has not begun.
  std::vector<Communicator::Message> early;
  // Of the last save, and of the last state that was gathered or resharded.
  std::shared_ptr<SavePlan> save_plan;
  std::shared_ptr<SavePlan> live_plan;

  // Null until the first background save, and until one has begun since the last other save.
  SharedSlot<Background> background;
  SharedSlot<PendingSave> last_save;
  // The last background save that no Checkpointer made. Each Checkpointer has a slot of its own.
  SharedSlot<PendingSave> last_plain_save;

  // Between the ranks' GPUs. Null until it is needed or borrowed, and after it has failed.
  std::unique_ptr<Transport> device_transport;
  bool borrowed_transport = false;

  // The owners of memory that an aborted transport may still touch.
  std::vector<std::shared_ptr<const void>> retained;
};

}  // namespace shardkeep
