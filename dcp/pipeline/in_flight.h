// Lets a GPU's copies run ahead of the worker threads, or behind them, so that a call waits for the
// GPU once for each wave of buffers and not for each buffer. FileWriter uses a Prefetcher, and the
// reader and Staging use a Backlog.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/copier.h"

namespace shardkeep {

// Fills numbered buffers from a GPU, a wave ahead of the threads that take them. Thread-safe.
class Prefetcher {
 public:
  // Starts the copies that fill buffer `number`.
  using Fetch = std::function<absl::Status(int64_t number, const Buffer& buffer, Copier& copier)>;

  // There are `count` buffers, which are pinned for `device`. The prefetcher holds up to two waves
  // of `wave` buffers.
  Prefetcher(int64_t count, int wave, Device* device, Fetch fetch);

  // Returns buffer `number`, once it is filled. Call once for each buffer, in about their order.
  absl::StatusOr<Buffer> Take(int64_t number);

 private:
  absl::Status QueueWave();

  const int wave_;
  Device* const device_;
  const Fetch fetch_;
  std::mutex mutex_;
  absl::Status failure_;
  std::vector<std::optional<Buffer>> buffers_;
  // How many buffers have their copies queued, and how many are known to be filled.
  int64_t queued_ = 0;
  int64_t filled_ = 0;
  Copier copier_;
};

// Keeps buffers until the GPUs are done with them. Thread-safe.
class Backlog {
 public:
  // The thread that adds the last of `wave` buffers waits for all of them.
  explicit Backlog(size_t wave = SIZE_MAX) : wave_(wave) {}

  // Takes over the waiting for the copies of `copier`, and then moves from `buffer`, unless that is
  // null, to keep it.
  absl::Status Add(Copier& copier, Buffer* buffer = nullptr);
  // Waits for everything that was added.
  absl::Status Finish();

 private:
  const size_t wave_;
  std::mutex mutex_;
  std::vector<Buffer> buffers_;
  BusyGpus busy_;
};

}  // namespace shardkeep
