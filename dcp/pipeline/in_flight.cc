#include "shardkeep/dcp/pipeline/in_flight.h"

#include <algorithm>

#include "shardkeep/base/status.h"

namespace shardkeep {

Prefetcher::Prefetcher(int64_t count, int wave, Device* device, Fetch fetch)
    : wave_(wave), device_(device), fetch_(std::move(fetch)), buffers_(count) {}

absl::Status Prefetcher::QueueWave() {
  for (const int64_t stop = std::min(queued_ + wave_, std::ssize(buffers_)); queued_ < stop;
       ++queued_) {
    SK_ASSIGN_OR_RETURN(Buffer buffer, Buffer::For(device_));
    SK_RETURN_IF_ERROR(fetch_(queued_, buffers_[queued_].emplace(std::move(buffer)), copier_));
  }
  return copier_.Flush();
}

absl::StatusOr<Buffer> Prefetcher::Take(int64_t number) {
  const std::scoped_lock lock(mutex_);
  while (failure_.ok() && filled_ <= number) {
    failure_ = Guarded([&] {
      if (queued_ == filled_) SK_RETURN_IF_ERROR(QueueWave());
      SK_RETURN_IF_ERROR(copier_.Finish());
      filled_ = queued_;
      return QueueWave();
    });
  }
  SK_RETURN_IF_ERROR(failure_);
  std::optional<Buffer>& slot = buffers_[number];
  if (!slot) return absl::InternalError("a buffer was taken twice");
  Buffer buffer = *std::move(slot);
  slot.reset();
  return buffer;
}

absl::Status Backlog::Add(Copier& copier, Buffer* buffer) {
  SK_ASSIGN_OR_RETURN(BusyGpus gpus, copier.Release());
  std::unique_lock lock(mutex_);
  busy_.Add(std::move(gpus));
  if (buffer != nullptr) buffers_.push_back(std::move(*buffer));
  if (buffers_.size() < wave_) return absl::OkStatus();
  const std::vector<Buffer> wave = std::exchange(buffers_, {});
  BusyGpus busy = std::move(busy_);
  lock.unlock();
  return busy.Wait();
}

absl::Status Backlog::Finish() {
  const std::scoped_lock lock(mutex_);
  absl::Status status = busy_.Wait();
  buffers_.clear();
  return status;
}

}  // namespace shardkeep
