// Gate holds up or fails chosen system calls of a POSIX store. The tests of background saves and of
// runs (in tests/dcp/save, tests/dcp/run and tests/dcp/torch) use it to stop a job at a known
// point.
#pragma once

#include <atomic>
#include <future>
#include <mutex>
#include <string>

#include "shardkeep/storage/location.h"
#include "shardkeep/storage/posix_store.h"

namespace shardkeep::testing {

// Blocks the system calls named `call`, on paths that end in `ending`, until Open is called. For
// example, Gate("fsync", ".shard") stops a save before it syncs a shard file.
class Gate {
 public:
  explicit Gate(std::string call, std::string ending = "")
      : call_(std::move(call)), ending_(std::move(ending)) {}

  // Returns `path` on a POSIX store whose calls pass through this gate. The gate must outlive every
  // use of that store.
  Location Before(std::string path) {
    const auto wait = [this](std::string_view call, const std::string& file) {
      if (call != call_ || !file.ends_with(ending_)) return 0;
      std::call_once(arrival_, [&] { arrived_.set_value(); });
      // A test that never opens the gate fails instead of hanging.
      return opened_.wait_for(std::chrono::minutes(1)) == std::future_status::ready ? error_.load()
                                                                                    : ETIMEDOUT;
    };
    return {MakePosixStore({.intercept = wait}), std::move(path)};
  }

  // Blocks until the first matching system call has reached the gate. Call at most once.
  void AwaitArrival() { arrived_.get_future().wait(); }

  // Lets waiting and later calls go on. If `error` is an errno, those calls fail with it. May be
  // called again to change the error.
  void Open(int error = 0) {
    error_ = error;
    std::call_once(opening_, [&] { open_.set_value(); });
  }

 private:
  std::string call_;
  std::string ending_;
  std::atomic<int> error_ = 0;
  std::once_flag arrival_;
  std::once_flag opening_;
  std::promise<void> arrived_;
  std::promise<void> open_;
  std::shared_future<void> opened_ = open_.get_future().share();
};

}  // namespace shardkeep::testing
