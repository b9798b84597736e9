#include "shardkeep/dcp/save/snapshot_memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <future>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/interrupt.h"
#include "shardkeep/dcp/comm/session.h"

namespace shardkeep {

// On Linux, setpriority affects only the calling thread.
void YieldToTraining() {
  constexpr int kNiceness = 10;
  ::setpriority(PRIO_PROCESS, 0, ::getpriority(PRIO_PROCESS, ::getpid()) + kNiceness);
}

std::shared_ptr<SnapshotMemory> SnapshotMemory::Of(Communicator& comm) {
  std::shared_ptr<SnapshotMemory> memory = comm.session().snapshot_memory.Get();
  if (memory == nullptr || memory->process_ != ::getpid()) {
    memory = std::make_shared<SnapshotMemory>();
    memory->process_ = ::getpid();
    comm.session().snapshot_memory.Set(memory);
  }
  if (const std::shared_ptr<PendingSave> preparing = std::exchange(memory->preparing_, nullptr)) {
    preparing->Interrupt();
    // The wait is for one buffer, and the memory must not be used before it ends.
    const InterruptScope none(nullptr);
    preparing->Await(PendingSave::Stage::kDone).IgnoreError();
  }
  return memory;
}

void SnapshotMemory::Prepare(int64_t bytes, Device* device) {
  Resize(std::max(CeilDiv(bytes, kBufferSize), std::ssize(buffers_)), device);
  preparing_ = std::make_shared<PendingSave>(nullptr);
  preparing_->Start([self = shared_from_this(), &preparing = *preparing_] {
    YieldToTraining();
    // An error is left for the save to meet.
    Guarded([&]() -> absl::Status {
      for (int64_t i = 0; i < std::ssize(self->buffers_) && !preparing.interrupted(); ++i) {
        SK_ASSIGN_OR_RETURN(const Buffer* buffer, self->Get(i));
        buffer->Touch();
      }
      return absl::OkStatus();
    }).IgnoreError();
    return PendingSave::Ending{SaveReport()};
  });
}

void SnapshotMemory::Resize(int64_t count, Device* device) {
  if (std::exchange(device_, device) != device) buffers_.clear();
  buffers_.resize(count);
}

absl::StatusOr<const Buffer*> SnapshotMemory::Get(int64_t number) {
  std::optional<Buffer>& slot = buffers_[number];
  if (slot) return &*slot;
  SK_ASSIGN_OR_RETURN(Buffer buffer, Buffer::For(device_));
  return &slot.emplace(std::move(buffer));
}

absl::Status SnapshotMemory::Free() {
  buffers_.clear();
  const auto free = [&] {
    SK_RETURN_IF_ERROR(on_gpus_.Free());
    return Buffer::FreeIdle();
  };
  return Guarded([&] { return std::async(std::launch::async, free).get(); });
}

}  // namespace shardkeep
