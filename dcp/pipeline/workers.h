// The threads of one call, with their progress and their stop signal.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

// Work that both reads and writes takes two buffers.
inline constexpr int64_t kLeastMemory = 2 * kBufferSize;

// For work that is dropped because of an error elsewhere, which is the one that gets reported.
inline absl::Status Cancelled() { return absl::CancelledError("the job has failed"); }

class Workers {
 public:
  Workers(std::optional<int> threads, int64_t memory) : threads_(threads), memory_(memory) {}

  // Tells them of a store that the call reads. They allow for its slowness and for its buffers.
  void WillRead(const Store& store);
  // The same for one that it writes, with files of at most this size.
  void WillWrite(const Store& store, int64_t largest);

  // Runs tasks 0 to count - 1, started in order, on as many threads as the budget has `buffers`
  // each for. Stops at the first error or exception, and returns it.
  absl::Status ForEach(int64_t count, int buffers, absl::FunctionRef<absl::Status(int64_t)> task);

  // How many threads that is, at most.
  int ThreadsFor(int buffers) const;

  // Takes bytes out of the budget, for buffers that the caller holds.
  void SetAside(int64_t bytes) { memory_ -= bytes; }

  void Cancel() { cancelled_ = true; }
  bool cancelled() const { return cancelled_; }

  // Progress, in bytes.
  void Expect(int64_t bytes) { expected_ += bytes; }
  void Advance(int64_t bytes) { done_ += bytes; }
  int64_t expected() const { return expected_; }
  int64_t done() const { return done_; }

  // A count that rises while work is getting done.
  void Tick() { ++ticks_; }
  int64_t ticks() const { return ticks_; }

 private:
  std::optional<int> threads_;
  int64_t memory_;
  std::atomic<int> for_stores_ = 0;
  // What a store holds for each thread that has a buffer.
  std::atomic<int64_t> held_by_reads_ = 0;
  std::atomic<int64_t> held_by_writes_ = 0;
  std::atomic<bool> cancelled_ = false;
  std::atomic<int64_t> expected_ = 0;
  std::atomic<int64_t> done_ = 0;
  std::atomic<int64_t> ticks_ = 0;
};

}  // namespace shardkeep
