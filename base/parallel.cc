#include "shardkeep/base/parallel.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <vector>

#include "shardkeep/base/status.h"

namespace shardkeep {

absl::Status InParallel(int64_t count, int threads, absl::FunctionRef<absl::Status(int64_t)> task) {
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  absl::Status first_error;
  const auto work = [&] {
    for (int64_t i = next++; i < count; i = next++) {
      const absl::Status status = Guarded([&] { return task(i); });
      if (status.ok()) continue;
      next = count;
      const std::scoped_lock lock(mutex);
      first_error.Update(status);
    }
  };
  {
    std::vector<std::jthread> helpers;
    // If the system refuses to start another thread, the threads that exist do all the tasks.
    Guarded([&] {
      for (int64_t t = 1; t < std::min<int64_t>(count, threads); ++t) helpers.emplace_back(work);
      return absl::OkStatus();
    }).IgnoreError();
    work();
  }
  return first_error;
}

}  // namespace shardkeep
