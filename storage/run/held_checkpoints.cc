#include "shardkeep/storage/run/held_checkpoints.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <tuple>

namespace shardkeep {
namespace {

constexpr int64_t kMostHeld = 64;

// A checkpoint's job, sequence number, step and time. The time tells apart the checkpoints of
// different runs that have no job id.
using HeldKey = std::tuple<uint64_t, int64_t, int64_t, int64_t>;

HeldKey HeldKeyOf(const RunRecord& record) {
  return {record.ancestry.job, record.sequence, record.label.step, record.time};
}

constinit std::mutex held_mutex;
constinit std::array<HeldKey, kMostHeld> held_keys;
constinit int64_t held_count = 0;

}  // namespace

void NoteHeld(const RunRecord& record) {
  const std::scoped_lock lock(held_mutex);
  held_keys[held_count++ % kMostHeld] = HeldKeyOf(record);
}

int64_t HeldSoFar() {
  const std::scoped_lock lock(held_mutex);
  return held_count;
}

const CheckpointInfo* LastHeld(const std::vector<CheckpointInfo>& checkpoints, int64_t since) {
  const std::scoped_lock lock(held_mutex);
  for (int64_t note = held_count; note-- > std::max(since, held_count - kMostHeld);) {
    const auto found = std::ranges::find(checkpoints, held_keys[note % kMostHeld], HeldKeyOf);
    if (found != checkpoints.end()) return &*found;
  }
  return nullptr;
}

}  // namespace shardkeep
