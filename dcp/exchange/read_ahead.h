// Holds the batches, each one buffer of data, that a rank has read from files and not yet sent. In
// exchange.cc, the threads that read put batches in, and the threads that run steps take them out.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "shardkeep/dcp/exchange/schedule.h"
#include "shardkeep/dcp/pipeline/buffer.h"

namespace shardkeep {

// Lets reading run ahead of sending by at most `capacity` batches. Thread-safe.
class ReadAhead {
 public:
  ReadAhead(const Schedule& schedule, int capacity);

  // Waits until there is room to read `batch`. Returns false once Close has been called.
  bool AwaitRoom(int batch);
  // Stores the buffer into which `batch` was read, or drops it if no step needs the batch.
  void Put(int batch, Buffer buffer);

  // Waits until `batch` has been read, and returns its buffer. Returns null once Close has been
  // called. Call once for each step that needs the batch.
  std::shared_ptr<const Buffer> Take(int batch);
  // Records that one step is done with `batch`. After the last such step the buffer is given up.
  void Release(int batch);

  // Ends all waits in AwaitRoom and Take, after a failure.
  void Close();

 private:
  struct Slot {
    std::shared_ptr<const Buffer> buffer;
    // How many steps have yet to release the batch.
    int users = 0;
  };

  // Advances `oldest_` past the batches that no step needs any more.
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
