#include "shardkeep/dcp/pipeline/workers.h"

#include <algorithm>
#include <mutex>
#include <thread>
#include <vector>

#include "shardkeep/planner/status.h"

namespace shardkeep {

int Workers::ThreadsFor(int buffers) const {
  if (buffers == 0) return threads_;
  return static_cast<int>(std::clamp<int64_t>(memory_ / (buffers * kBufferSize), 1, threads_));
}

absl::Status Workers::ForEach(int64_t count, int buffers,
                              absl::FunctionRef<absl::Status(int64_t)> task) {
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  absl::Status first_error;
  const auto work = [&] {
    for (int64_t i = next++; i < count; i = next++) {
      const absl::Status status = cancelled_ ? Cancelled() : Guarded([&] { return task(i); });
      Tick();
      if (status.ok()) continue;
      next = count;
      const std::scoped_lock lock(mutex);
      first_error.Update(status);
    }
  };
  {
    std::vector<std::jthread> helpers;
    for (int64_t t = 1; t < std::min<int64_t>(count, ThreadsFor(buffers)); ++t) {
      helpers.emplace_back(work);
    }
    work();
  }
  return first_error;
}

}  // namespace shardkeep
