// The worker threads of one call, with their memory budget, progress and stop signal. Each
// Operation owns a Workers, on which the reader, FileWriter and the exchange run their tasks.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "shardkeep/dcp/pipeline/buffer.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

// The smallest memory budget. Work that both reads and writes takes two buffers.
inline constexpr int64_t kLeastMemory = 2 * kBufferSize;

// Returns the status of work that is dropped because of an error elsewhere. That other error is the
// one that gets reported.
inline absl::Status Cancelled() { return absl::CancelledError("the job has failed"); }

class Workers {
 public:
  // `threads` and `memory` are the options of those names in RunOptions.
  Workers(std::optional<int> threads, int64_t memory) : threads_(threads), memory_(memory) {}

  // Declares that the call reads from `store`. For an object store, which is slow and holds buffers
  // of its own, the default number of threads rises and each thread counts for more memory.
  void WillRead(const Store& store);
  // Declares that the call writes files of at most `largest` bytes to `store`. For a store that
  // uploads in parts, the default number of threads rises and each thread also counts for a part.
  void WillWrite(const Store& store, int64_t largest);

  // Runs `task` for 0 to count - 1, started in that order, on ThreadsFor(buffers) threads. Stops at
  // the first error or exception, and returns it as a status.
  absl::Status ForEach(int64_t count, int buffers, absl::FunctionRef<absl::Status(int64_t)> task);

  // Returns how many threads may run if each holds `buffers` buffers: as many as the budget has
  // room for, within the limit on threads, and at least one.
  int ThreadsFor(int buffers) const;

  // Takes bytes out of the budget, for buffers that the caller holds.
  void SetAside(int64_t bytes) { memory_ -= bytes; }

  // Makes ForEach fail with Cancelled() instead of starting further tasks. For any thread.
  void Cancel() { cancelled_ = true; }
  bool cancelled() const { return cancelled_; }

  // The progress that RunOptions::on_progress is given, in bytes. Expect adds to the total, and
  // Advance to the bytes that are done.
  void Expect(int64_t bytes) { expected_ += bytes; }
  void Advance(int64_t bytes) { done_ += bytes; }
  int64_t expected() const { return expected_; }
  int64_t done() const { return done_; }

  // Ticks are a count that rises while work is getting done. Operation watches the count to detect
  // a stalled rank.
  void Tick() { ++ticks_; }
  int64_t ticks() const { return ticks_; }

 private:
  std::optional<int> threads_;
  int64_t memory_;
  // How many requests the call's object store wants under way at once, or 0 without one.
  std::atomic<int> for_stores_ = 0;
  // The bytes that a store holds for each thread that has a buffer, in reading and in writing.
  std::atomic<int64_t> held_by_reads_ = 0;
  std::atomic<int64_t> held_by_writes_ = 0;
  std::atomic<bool> cancelled_ = false;
  std::atomic<int64_t> expected_ = 0;
  std::atomic<int64_t> done_ = 0;
  std::atomic<int64_t> ticks_ = 0;
};

}  // namespace shardkeep
