// Holding a store's system calls up, and failing them.
#pragma once

#include <atomic>
#include <future>
#include <mutex>
#include <string>

#include "shardkeep/storage/location.h"
#include "shardkeep/storage/posix_store.h"

namespace shardkeep::testing {

// Calls of one name, on paths with one ending, wait until it is opened.
class Gate {
 public:
  explicit Gate(std::string call, std::string ending = "")
      : call_(std::move(call)), ending_(std::move(ending)) {}

  Location Before(std::string path) {
    const auto wait = [this](std::string_view call, const std::string& file) {
      if (call != call_ || !file.ends_with(ending_)) return 0;
      std::call_once(arrival_, [&] { arrived_.set_value(); });
      // A test that never opens it fails instead of hanging.
      return opened_.wait_for(std::chrono::minutes(1)) == std::future_status::ready ? error_.load()
                                                                                    : ETIMEDOUT;
    };
    return {MakePosixStore({.intercept = wait}), std::move(path)};
  }

  void AwaitArrival() { arrived_.get_future().wait(); }

  // With an errno, the calls fail from now on.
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
