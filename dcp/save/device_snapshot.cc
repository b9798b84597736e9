#include "shardkeep/dcp/save/device_snapshot.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/pipeline/copier.h"

namespace shardkeep {
namespace {

// The alignment at which a GPU copies fastest.
constexpr int64_t kSnapshotAlignment = 16;

int64_t SnapshotBytes(const Leaf& leaf) {
  int64_t bytes = 0;
  for (const Region& region : leaf.regions) bytes += RoundUp(region.bytes(), kSnapshotAlignment);
  return bytes;
}

}  // namespace

absl::Status DeviceSnapshot::Reserve(const std::map<Device*, int64_t>& needs, int64_t limit) {
  int64_t held = 0;
  for (const auto& [device, block] : blocks_) held += std::ssize(block);
  const auto fits = [&](const auto& need) {
    return std::ssize(blocks_[need.first]) >= need.second;
  };
  if (held <= limit && std::ranges::all_of(needs, fits)) return absl::OkStatus();
  SK_RETURN_IF_ERROR(Free());
  for (const auto& [device, size] : needs) {
    const absl::StatusOr<std::byte*> memory = device->Allocate(size);
    if (memory.ok()) {
      blocks_[device] = {*memory, static_cast<size_t>(size)};
    } else if (!absl::IsResourceExhausted(memory.status())) {
      return memory.status();
    } else if (!std::exchange(has_warned_, true)) {
      Warn({},
           absl::StrCat("a GPU has no room for the ", HumanBytes(size), " that `device_memory` ",
                        "allows, so the save waits for its copy in host memory"));
    }
  }
  return absl::OkStatus();
}

absl::Status DeviceSnapshot::Take(std::span<Leaf* const> leaves, int64_t limit) {
  std::vector<Leaf*> chosen;
  std::map<Device*, int64_t> needs;
  int64_t left = limit;
  for (Leaf* leaf : leaves) {
    const int64_t size = SnapshotBytes(*leaf);
    if (size > left) continue;
    left -= size;
    needs[leaf->view.device] += size;
    chosen.push_back(leaf);
  }
  SK_RETURN_IF_ERROR(Reserve(needs, limit));

  std::map<Device*, std::span<std::byte>> free = blocks_;
  Copier copier;
  for (Leaf* leaf : chosen) {
    std::span<std::byte>& room = free[leaf->view.device];
    if (room.empty()) continue;
    for (Region& region : leaf->regions) {
      Region copy = Region::Packed(region.box, room.data(), region.dtype);
      copy.device = region.device;
      SK_RETURN_IF_ERROR(copier.Copy(region.box, region, copy));
      room = room.subspan(RoundUp(region.bytes(), kSnapshotAlignment));
      region = std::move(copy);
    }
    leaf->steady = true;
  }
  SK_ASSIGN_OR_RETURN(BusyGpus busy, copier.Release());
  // Whatever reads the copies comes later in the same queues.
  busy.Forget();
  return absl::OkStatus();
}

absl::Status DeviceSnapshot::Free() {
  absl::Status status;
  for (const auto& [device, block] : std::exchange(blocks_, {})) {
    if (!block.empty()) status.Update(device->Free(block.data()));
  }
  return status;
}

}  // namespace shardkeep
