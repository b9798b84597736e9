// The batches that a rank has read and not yet given away.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "shardkeep/dcp/exchange/schedule.h"
#include "shardkeep/dcp/pipeline/buffer.h"

namespace shardkeep {

// Lets reading run ahead of sending, by so many batches. Thread-safe.
class ReadAhead {
 public:
  ReadAhead(const Schedule& schedule, int capacity);

  // Waits until a batch may be read. False once it is closed.
  bool AwaitRoom(int batch);
  void Put(int batch, Buffer buffer);

  // Once for each step that needs the batch. Waits for it. Null once it is closed.
  std::shared_ptr<const Buffer> Take(int batch);
  // After that step.
  void Release(int batch);

  void Close();

 private:
  struct Slot {
    std::shared_ptr<const Buffer> buffer;
    int users = 0;
  };

  void SkipUnused();

  int capacity_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Slot> slots_;
  // The first batch that is still needed.
  int oldest_ = 0;
  bool closed_ = false;
};

}  // namespace shardkeep
