#include "shardkeep/dcp/pipeline/region_hasher.h"

#include <algorithm>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"

namespace shardkeep {
namespace {

constexpr int64_t kWord = sizeof(uint64_t);
// The alignment of a copy in a lane's room, at which the GPU copies fastest.
constexpr int64_t kRoomAlignment = 16;

}  // namespace

absl::Status ForEachWindow(const Region& region,
                           absl::FunctionRef<void(std::span<const std::byte>)> take) {
  const int64_t size = SizeOf(region.dtype);
  const int64_t total = region.bytes();
  std::optional<Buffer> buffer;
  if (region.device != nullptr || !IsPacked(region.box.shape, region.strides)) {
    SK_ASSIGN_OR_RETURN(buffer, Buffer::For(region.device));
  }
  Copier copier;
  const int64_t step = region.device != nullptr ? kBufferSize : kWindowSize;
  for (int64_t start = 0; start < total; start += step) {
    const int64_t count = std::min(step, total - start);
    if (buffer) {
      SK_RETURN_IF_ERROR(
          copier.Pack(region, region.box, {start / size, (start + count) / size}, buffer->data()));
      SK_RETURN_IF_ERROR(copier.Finish());
    }
    const std::span<const std::byte> bytes(buffer ? buffer->data() : region.data + start, count);
    for (int64_t at = 0; at < count; at += kWindowSize) {
      take(bytes.subspan(at, std::min(kWindowSize, count - at)));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> HashOnCpu(const Region& region) {
  uint64_t sum = 0;
  int64_t word = 0;
  SK_RETURN_IF_ERROR(ForEachWindow(region, [&](std::span<const std::byte> window) {
    kernels::Do(kernels::HashRun{window.data(), std::ssize(window), word, &sum}, 0, 1);
    word += kWindowSize / kWord;
  }));
  return sum;
}

absl::StatusOr<RegionHasher::Lane*> RegionHasher::LaneOf(Device* device) {
  if (const auto known = lanes_.find(device); known != lanes_.end()) {
    return std::ssize(known->second.positions) < kBufferSize / kWord ? &known->second : nullptr;
  }
  std::shared_ptr<Workbench> bench = device == nullptr ? nullptr : device->workbench();
  if (bench == nullptr) return nullptr;
  absl::StatusOr<Buffer> sums = Buffer::On(device);
  if (absl::IsResourceExhausted(sums.status())) return nullptr;
  SK_RETURN_IF_ERROR(sums.status());
  Lane& lane = lanes_.emplace(device, Lane{std::move(bench), *std::move(sums)}).first->second;
  busy_.Add(device);
  SK_RETURN_IF_ERROR(lane.bench->Zero(lane.sums.data(), kBufferSize));
  return &lane;
}

absl::Status RegionHasher::Add(const Region& region) {
  SK_ASSIGN_OR_RETURN(Lane * lane, LaneOf(region.device));
  const bool in_place = !region.may_vanish && IsPacked(region.box.shape, region.strides);
  if (lane != nullptr && !in_place && !lane->room) {
    absl::StatusOr<Buffer> room = Buffer::On(region.device);
    if (absl::IsResourceExhausted(room.status())) {
      lane = nullptr;
    } else {
      SK_ASSIGN_OR_RETURN(lane->room, std::move(room));
    }
  }
  if (lane == nullptr) {
    SK_ASSIGN_OR_RETURN(hashes_.emplace_back(), HashOnCpu(region));
    return absl::OkStatus();
  }
  uint64_t* const sum = reinterpret_cast<uint64_t*>(lane->sums.data()) + lane->positions.size();
  lane->positions.push_back(hashes_.size());
  hashes_.push_back(0);
  if (!in_place) return AddCopies(region, sum, *lane);
  lane->runs.push_back({region.data, region.bytes(), 0, sum});
  return absl::OkStatus();
}

absl::Status RegionHasher::AddCopies(const Region& region, uint64_t* sum, Lane& lane) {
  const int64_t size = SizeOf(region.dtype);
  for (int64_t start = 0; start < region.bytes(); start += kBufferSize) {
    const int64_t count = std::min(kBufferSize, region.bytes() - start);
    if (lane.room_used + count > kBufferSize) SK_RETURN_IF_ERROR(Launch(lane));
    std::byte* out =
        lane.room->data() + lane.room_used;  // NOLINT(bugprone-unchecked-optional-access)
    lane.room_used += RoundUp(count, kRoomAlignment);
    lane.runs.push_back({out, count, start / kWord, sum});
    for (const Box& run : FlatRangeBoxes(region.box, {start / size, (start + count) / size})) {
      SK_RETURN_IF_ERROR(
          copier_.Copy(run, region, Region::InBuffer(run, out, region.dtype, region.device)));
      out += run.Volume() * size;
    }
  }
  return absl::OkStatus();
}

// The queue runs in order, so the room is free again for the copies that are queued after this.
absl::Status RegionHasher::Launch(Lane& lane) {
  SK_RETURN_IF_ERROR(copier_.Flush());
  lane.room_used = 0;
  return lane.bench->Launch(std::exchange(lane.runs, {}));
}

absl::Status RegionHasher::Flush() {
  for (auto& [device, lane] : lanes_) SK_RETURN_IF_ERROR(Launch(lane));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint64_t>> RegionHasher::Finish() {
  SK_RETURN_IF_ERROR(Flush());
  for (auto& [device, lane] : lanes_) {
    SK_ASSIGN_OR_RETURN(const Buffer sums, Buffer::For(device));
    SK_RETURN_IF_ERROR(
        device->Enqueue({.from = lane.sums.data(),
                         .to = sums.data(),
                         .width = std::max<int64_t>(std::ssize(lane.positions), 1) * kWord,
                         .to_host = true}));
    SK_RETURN_IF_ERROR(device->Finish());
    const auto* words = reinterpret_cast<const uint64_t*>(sums.data());
    for (const size_t position : lane.positions) hashes_[position] = *words++;
  }
  SK_ASSIGN_OR_RETURN(BusyGpus done, copier_.Release());
  done.Forget();
  busy_.Forget();
  return std::move(hashes_);
}

}  // namespace shardkeep
