#include "shardkeep/dcp/pipeline/copier.h"

#include <algorithm>
#include <numeric>

#include "shardkeep/base/status.h"

namespace shardkeep {
namespace {

// The staging buffer has one half for a copy's source, and one for its target.
constexpr int64_t kHalf = kBufferSize / 2;
// CUDA's limit for the distance between rows.
constexpr int64_t kWidestPitch = INT32_MAX;
constexpr size_t kLargestBatch = 1024;

Device* DeviceOf(const Region& from, const Region& to) {
  return from.device != nullptr ? from.device : to.device;
}

// Returns whether the elements along `axis` are consecutive in both the source and the target.
bool IsRun(const Axis& axis, int64_t element_size) {
  return axis.from == element_size && axis.to == element_size;
}

// Returns a region's dimensions, from the one with the longest stride to the one with the shortest.
Dims MemoryOrder(const Region& region) {
  Dims order(region.strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t d) { return region.strides[d]; });
  return order;
}

// Returns a region over the same memory as `region`, with its dimensions in `order`.
Region Reordered(const Region& region, const Dims& order) {
  Region result = region;
  for (size_t d = 0; d < order.size(); ++d) {
    result.box.offset[d] = region.box.offset[order[d]];
    result.box.shape[d] = region.box.shape[order[d]];
    result.strides[d] = region.strides[order[d]];
  }
  return result;
}

// Returns a region at `memory`, on the host and without gaps, whose elements lie in the same order
// as those of `original`.
Region Mirror(const Region& original, std::byte* memory) {
  Region mirror{original.box, memory, original.dtype, original.strides};
  const Dims order = MemoryOrder(original);
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    mirror.strides[order[i]] = stride;
    stride *= original.box.shape[order[i]];
  }
  return mirror;
}

}  // namespace

absl::Status Copier::Repeat(RowCopy copy, std::span<const Axis> axes) {
  if (axes.empty()) {
    batch_.push_back(copy);
    return batching_ && batch_.size() < kLargestBatch ? absl::OkStatus() : Flush();
  }
  const Axis& outer = axes.back();
  for (int64_t i = 0; i < outer.count; ++i, copy.from += outer.from, copy.to += outer.to) {
    SK_RETURN_IF_ERROR(Repeat(copy, axes.first(axes.size() - 1)));
  }
  return absl::OkStatus();
}

absl::Status Copier::Flush() {
  absl::Status status = batch_.empty() ? absl::OkStatus() : batch_device_->Enqueue(batch_);
  batch_.clear();
  return status;
}

absl::Status Copier::Enqueue(const Region& from, const Region& to) {
  Device* device = DeviceOf(from, to);
  if (std::ranges::find(busy_, device) == busy_.end()) busy_.push_back(device);
  if (device != batch_device_) SK_RETURN_IF_ERROR(Flush());
  batch_device_ = device;
  const Dims order = MemoryOrder(from.device != nullptr ? from : to);
  const Region source = Reordered(from, order);
  const Axes joined = JoinAxes(source.box.shape, source, Reordered(to, order));
  std::span<const Axis> axes = joined;

  RowCopy copy{.from = from.data,
               .to = to.data,
               .width = SizeOf(from.dtype),
               .from_host = from.device == nullptr,
               .to_host = to.device == nullptr};
  if (IsRun(axes[0], copy.width)) {
    copy.width *= axes[0].count;
    axes = axes.subspan(1);
  }
  if (!axes.empty() && std::min(axes[0].from, axes[0].to) >= copy.width &&
      std::max(axes[0].from, axes[0].to) <= kWidestPitch) {
    copy.count = axes[0].count;
    copy.from_pitch = axes[0].from;
    copy.to_pitch = axes[0].to;
    axes = axes.subspan(1);
  }
  return Repeat(copy, axes);
}

absl::Status Copier::CopyThroughHost(const Region& from, const Region& to) {
  if (staging_ == nullptr) {
    SK_ASSIGN_OR_RETURN(Buffer buffer, Buffer::For(DeviceOf(from, to)));
    staging_ = std::make_unique<Buffer>(std::move(buffer));
  }
  const int64_t most = kHalf / std::max(SizeOf(from.dtype), SizeOf(to.dtype));
  const int64_t total = from.box.Volume();
  for (int64_t start = 0; start < total; start += most) {
    for (const Box& slab : FlatRangeBoxes(from.box, {start, std::min(total, start + most)})) {
      const Region source = from.Part(slab);
      const Region target = to.Part(slab);
      const Region before = from.device == nullptr ? source : Mirror(source, staging_->data());
      const Region after = to.device == nullptr ? target : Mirror(target, staging_->data() + kHalf);
      if (from.device != nullptr) SK_RETURN_IF_ERROR(Enqueue(source, before));
      // Finish also waits for the previous slab to leave the second half of the staging buffer.
      SK_RETURN_IF_ERROR(Finish());
      CopyBox(slab, before, after, &caster_);
      if (to.device != nullptr) SK_RETURN_IF_ERROR(Enqueue(after, target));
    }
  }
  return absl::OkStatus();
}

absl::Status Copier::Copy(const Box& box, const Region& from, const Region& to) {
  if (from.device == nullptr && to.device == nullptr) {
    CopyBox(box, from, to, &caster_);
    return absl::OkStatus();
  }
  const bool reachable = from.device == nullptr ? from.buffered
                         : to.device == nullptr ? to.buffered
                                                : from.device == to.device;
  const bool plain = reachable && from.dtype == to.dtype &&
                     IsRun(JoinAxes(box.shape, from, to)[0], SizeOf(from.dtype));
  return plain ? Enqueue(from.Part(box), to.Part(box))
               : CopyThroughHost(from.Part(box), to.Part(box));
}

absl::Status Copier::Pack(const Region& from, const Box& piece, Range elements, std::byte* out,
                          Reuse reuse) {
  if (from.device == nullptr) {
    shardkeep::Pack(from, piece, elements, out, reuse);
    return absl::OkStatus();
  }
  for (const Box& run : FlatRangeBoxes(piece, elements)) {
    SK_RETURN_IF_ERROR(Copy(run, from, Region::InBuffer(run, out, from.dtype)));
    out += run.Volume() * SizeOf(from.dtype);
  }
  return absl::OkStatus();
}

absl::Status Copier::Unpack(const std::byte* in, DType dtype, const Box& piece, Range elements,
                            const Region& to) {
  if (to.device == nullptr) {
    shardkeep::Unpack(in, dtype, piece, elements, to, &caster_);
    return absl::OkStatus();
  }
  for (const Box& run : FlatRangeBoxes(piece, elements)) {
    if (const std::optional<Box> wanted = Intersect(run, to.box)) {
      SK_RETURN_IF_ERROR(
          Copy(*wanted, Region::InBuffer(run, const_cast<std::byte*>(in), dtype), to));
    }
    in += run.Volume() * SizeOf(dtype);
  }
  return absl::OkStatus();
}

absl::Status Copier::CheckCasts(const Path* key, DType dtype) const {
  if (!caster_.overflowed()) return absl::OkStatus();
  return absl::FailedPreconditionError(Quoted(*key) + " has a number that is too large for " +
                                       ToString(dtype) + ". Give it a wider dtype");
}

absl::Status Copier::Finish() {
  absl::Status status = Flush();
  for (Device* device : busy_) status.Update(device->Finish());
  busy_.clear();
  return status;
}

}  // namespace shardkeep
