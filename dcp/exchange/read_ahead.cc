#include "shardkeep/dcp/exchange/read_ahead.h"

namespace shardkeep {

ReadAhead::ReadAhead(const Schedule& schedule, int capacity)
    : capacity_(capacity), slots_(schedule.batches) {
  for (const Step& step : schedule.steps) {
    if (step.batch >= 0) ++slots_[step.batch].users;
  }
  SkipUnused();
}

void ReadAhead::SkipUnused() {
  while (oldest_ < std::ssize(slots_) && slots_[oldest_].users == 0) ++oldest_;
}

bool ReadAhead::AwaitRoom(int batch) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closed_ || batch < oldest_ + capacity_; });
  return !closed_;
}

void ReadAhead::Put(int batch, Buffer buffer) {
  const std::scoped_lock lock(mutex_);
  if (slots_[batch].users > 0) slots_[batch].buffer = std::make_shared<Buffer>(std::move(buffer));
  changed_.notify_all();
}

std::shared_ptr<const Buffer> ReadAhead::Take(int batch) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return closed_ || slots_[batch].buffer != nullptr; });
  return closed_ ? nullptr : slots_[batch].buffer;
}

void ReadAhead::Release(int batch) {
  const std::scoped_lock lock(mutex_);
  if (--slots_[batch].users > 0) return;
  slots_[batch].buffer = nullptr;
  SkipUnused();
  changed_.notify_all();
}

void ReadAhead::Close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  changed_.notify_all();
}

}  // namespace shardkeep
