#include "shardkeep/dcp/save/staging.h"

#include <algorithm>
#include <ranges>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/in_flight.h"

namespace shardkeep {

Staging::Staging(FileWriter& writer, absl::FunctionRef<bool(const Record&)> is_urgent,
                 std::optional<int64_t> limit, Device* device, SnapshotMemory& memory)
    : writer_(writer), device_(device), memory_(memory), buffer_of_(writer.tasks(), -1) {
  int64_t needed = 0;
  for (int64_t task = 0; task < writer.tasks(); ++task) needed += writer.PlaceOf(task) ? 0 : 1;
  int64_t left = std::min(needed, limit.value_or(INT64_MAX) / kBufferSize);
  // If some tasks get no buffer, the urgent and the deferred tasks are written at different times,
  // and so must not share an upload part.
  const bool by_parts = left < needed;
  for (int64_t first = 0, task = 0; first < writer.tasks(); first = task) {
    bool urgent = false;
    do {
      urgent |= std::ranges::any_of(writer.RecordsOf(task++), is_urgent);
    } while (by_parts && task < writer.tasks() && writer.Continues(task));
    for (int64_t i = first; i < task; ++i) (urgent ? urgent_ : deferred_).excess.push_back(i);
  }
  memory.Resize(left, device);
  // The tasks without a buffer are written first. Giving the buffers to the last tasks therefore
  // makes the files fill from the front.
  for (Group* group : {&urgent_, &deferred_}) {
    for (const int64_t task : std::exchange(group->excess, {}) | std::views::reverse) {
      const bool has_place = writer.PlaceOf(task).has_value();
      if (!has_place && left > 0) buffer_of_[task] = --left;
      (has_place || buffer_of_[task] >= 0 ? group->held : group->excess).push_back(task);
    }
    std::ranges::reverse(group->held);
    std::ranges::reverse(group->excess);
  }
}

absl::StatusOr<Buffer> Staging::BufferOf(int64_t task) {
  if (std::optional<Buffer> place = writer_.PlaceOf(task)) return *std::move(place);
  SK_ASSIGN_OR_RETURN(const Buffer* buffer, memory_.Get(buffer_of_[task]));
  return Buffer::Over(buffer->data());
}

std::vector<int64_t> Staging::Held() const {
  std::vector<int64_t> tasks;
  std::ranges::merge(urgent_.held, deferred_.held, std::back_inserter(tasks));
  return tasks;
}

absl::Status Staging::Copy(const Group& group, Workers& workers) {
  const int64_t count = std::ssize(group.held);
  if (device_ != nullptr) {
    // All copies are queued before any is waited for, so that PCIe is never idle.
    Backlog backlog;
    SK_RETURN_IF_ERROR(workers.ForEach(count, 1, [&](int64_t i) -> absl::Status {
      SK_ASSIGN_OR_RETURN(const Buffer buffer, BufferOf(group.held[i]));
      Copier copier;
      SK_RETURN_IF_ERROR(writer_.Fetch(group.held[i], buffer, copier));
      return backlog.Add(copier);
    }));
    SK_RETURN_IF_ERROR(backlog.Finish());
  }
  return workers.ForEach(count, 1, [&](int64_t i) -> absl::Status {
    SK_ASSIGN_OR_RETURN(const Buffer buffer, BufferOf(group.held[i]));
    return writer_.Stage(group.held[i], buffer);
  });
}

}  // namespace shardkeep
