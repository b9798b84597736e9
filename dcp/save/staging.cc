#include "shardkeep/dcp/save/staging.h"

#include <algorithm>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/in_flight.h"

namespace shardkeep {

Staging::Staging(FileWriter& writer, absl::FunctionRef<bool(const Record&)> is_urgent,
                 std::optional<int64_t> limit, Device* device, SnapshotMemory& memory)
    : writer_(writer), device_(device), memory_(memory) {
  int64_t left = std::min(writer.tasks(), limit.value_or(INT64_MAX) / kBufferSize);
  // If some tasks get no buffer, the urgent and the deferred tasks are written at different times,
  // and so must not share an upload part.
  const bool by_parts = left < writer.tasks();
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
    const auto first = group->excess.end() - std::min(left, std::ssize(group->excess));
    group->held.assign(first, group->excess.end());
    group->excess.erase(first, group->excess.end());
    left -= std::ssize(group->held);
  }
}

std::vector<int64_t> Staging::Held() const {
  std::vector<int64_t> tasks;
  std::ranges::merge(urgent_.held, deferred_.held, std::back_inserter(tasks));
  return tasks;
}

absl::Status Staging::Copy(const Group& group, Workers& workers) {
  const int64_t first = &group == &urgent_ ? 0 : std::ssize(urgent_.held);
  const int64_t count = std::ssize(group.held);
  if (device_ != nullptr) {
    // All copies are queued before any is waited for, so that PCIe is never idle.
    Backlog backlog;
    SK_RETURN_IF_ERROR(workers.ForEach(count, 1, [&](int64_t i) -> absl::Status {
      SK_ASSIGN_OR_RETURN(const Buffer* buffer, memory_.Get(first + i));
      Copier copier;
      SK_RETURN_IF_ERROR(writer_.Fetch(group.held[i], *buffer, copier));
      return backlog.Add(copier);
    }));
    SK_RETURN_IF_ERROR(backlog.Finish());
  }
  return workers.ForEach(count, 1, [&](int64_t i) -> absl::Status {
    SK_ASSIGN_OR_RETURN(const Buffer* buffer, memory_.Get(first + i));
    return writer_.Stage(group.held[i], *buffer);
  });
}

}  // namespace shardkeep
