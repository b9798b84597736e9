#include "shardkeep/dcp/pipeline/workers.h"

#include <algorithm>

#include "shardkeep/base/parallel.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

constexpr int kUsualThreads = 8;

}  // namespace

// An object store's answer arrives in the client's own memory, which grows by doubling and so may
// take twice a buffer.
void Workers::WillRead(const Store& store) {
  if (!store.HoldsObjects()) return;
  for_stores_ = RequestsAtOnce(store);
  held_by_reads_ = 2 * kBufferSize;
}

void Workers::WillWrite(const Store& store, int64_t largest) {
  const Writing writing = store.WritingOf(largest);
  if (writing.part_size == 0) return;
  for_stores_ = RequestsAtOnce(store);
  held_by_writes_ = writing.part_size;
}

int Workers::ThreadsFor(int buffers) const {
  const int most = threads_.value_or(std::max<int>(kUsualThreads, for_stores_));
  if (buffers == 0) return most;
  const int64_t each = buffers * kBufferSize + held_by_reads_ + held_by_writes_;
  // The budget leaves room for one more upload part, which may be waiting for the next thread.
  return static_cast<int>(std::clamp<int64_t>((memory_ - held_by_writes_) / each, 1, most));
}

absl::Status Workers::ForEach(int64_t count, int buffers,
                              absl::FunctionRef<absl::Status(int64_t)> task) {
  return InParallel(count, ThreadsFor(buffers), [&](int64_t i) {
    absl::Status status = cancelled_ ? Cancelled() : task(i);
    Tick();
    return status;
  });
}

}  // namespace shardkeep
