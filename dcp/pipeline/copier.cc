#include "shardkeep/dcp/pipeline/copier.h"

#include <algorithm>
#include <numeric>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/float_caster.h"

namespace shardkeep {
namespace {

// The staging buffer has one half for a copy's source, one for its target, and then the flags.
constexpr int64_t kHalf = (kBufferSize - Workbench::kFlags * int64_t{sizeof(uint64_t)}) / 2;
// CUDA's limit for the distance between rows.
constexpr int64_t kWidestPitch = INT32_MAX;
// The most elements of one kernels::Conversion.
constexpr int64_t kLargestConversion = 1 << 26;

// A Caster that forwards to another, and remembers whether any cast has overflowed.
struct CastWatch final : Caster {
  explicit CastWatch(const Caster* inner) : caster(inner) {}

  bool Cast(const std::byte* from, DType from_type, std::byte* to, DType to_type,
            int64_t count) const override {
    const bool fits = caster->Cast(from, from_type, to, to_type, count);
    overflowed |= !fits;
    return fits;
  }

  const Caster* caster;
  mutable bool overflowed = false;
};

absl::Status Overflow(const Path* key, DType dtype) {
  return absl::FailedPreconditionError(Quoted(*key) + " has a number that is too large for " +
                                       ToString(dtype) + ". Give it a wider dtype");
}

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

// Returns the axes of a copy, innermost first in the memory of `leading`, which is `from` or `to`.
// The strides count each region's own elements' bytes.
Axes AxesOf(const Region& from, const Region& to, const Region& leading) {
  const Dims order = MemoryOrder(leading);
  const Region source = Reordered(from, order);
  Axes axes = JoinAxes(source.box.shape, source, Reordered(to, order));
  for (Axis& axis : axes) axis.to = axis.to / SizeOf(from.dtype) * SizeOf(to.dtype);
  return axes;
}

// Calls `add` with `job` moved to each position of `axes`, which are innermost first.
template <typename Job, typename Add>
absl::Status Repeat(Job job, std::span<const Axis> axes, const Add& add) {
  if (axes.empty()) return add(job);
  const Axis& outer = axes.back();
  for (int64_t i = 0; i < outer.count; ++i) {
    SK_RETURN_IF_ERROR(Repeat(job, axes.first(axes.size() - 1), add));
    job.from = static_cast<const std::byte*>(job.from) + outer.from;
    job.to = static_cast<std::byte*>(job.to) + outer.to;
  }
  return absl::OkStatus();
}

// Returns the route of a copy whose end in host memory, if it has one, spans `size` bytes.
GpuBatch::Route RouteOf(const Region& from, const Region& to, int64_t size) {
  using enum GpuBatch::Way;
  if (from.device == to.device) return {from.device, kWithin};
  const auto start = reinterpret_cast<int64_t>(from.device == nullptr ? from.data : to.data);
  return {DeviceOf(from, to), from.device == nullptr ? kFromHost : kToHost, {start, start + size}};
}

}  // namespace

void BusyGpus::Add(Device* gpu) {
  if (std::ranges::find(gpus_, gpu) == gpus_.end()) gpus_.push_back(gpu);
}

void BusyGpus::Add(BusyGpus other) {
  for (Device* gpu : std::exchange(other.gpus_, {})) Add(gpu);
}

absl::Status BusyGpus::Wait() {
  absl::Status status;
  for (Device* gpu : std::exchange(gpus_, {})) status.Update(gpu->Finish());
  return status;
}

absl::Status Copier::EnqueueRows(const Region& from, const Region& to) {
  Device* device = DeviceOf(from, to);
  busy_.Add(device);
  // The batch might otherwise overwrite the target, as a gap between two of its own.
  SK_RETURN_IF_ERROR(Flush());
  const Axes joined = AxesOf(from, to, from.device != nullptr ? from : to);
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
  return Repeat(copy, axes, [&](const RowCopy& one) { return device->Enqueue(one); });
}

absl::Status Copier::NeedStaging(Device* device) {
  if (staging_) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(staging_, Buffer::For(device));
  return absl::OkStatus();
}

std::byte* Copier::staging() const { return staging_ ? staging_->data() : nullptr; }
uint64_t* Copier::flags() const { return reinterpret_cast<uint64_t*>(staging() + 2 * kHalf); }

absl::StatusOr<uint64_t*> Copier::NewFlag(Device* device, const Path* key, DType dtype) {
  SK_RETURN_IF_ERROR(NeedStaging(device));
  if (std::ssize(narrowings_) == Workbench::kFlags) SK_RETURN_IF_ERROR(Wait());
  narrowings_.push_back({key, dtype});
  return flags() + narrowings_.size() - 1;
}

absl::Status Copier::AddRun(const Region& from, const Region& to, int64_t size) {
  const GpuBatch::Route route = RouteOf(from, to, size);
  busy_.Add(route.device);
  return batch_.Add(route, {from.data, to.data, size});
}

absl::Status Copier::Convert(const Region& from, const Region& to, const Path* key) {
  if (const int64_t total = from.box.Volume(); total > kLargestConversion) {
    for (int64_t start = 0; start < total; start += kLargestConversion) {
      for (const Box& slab :
           FlatRangeBoxes(from.box, {start, std::min(total, start + kLargestConversion)})) {
        SK_RETURN_IF_ERROR(Convert(from.Part(slab), to.Part(slab), key));
      }
    }
    return absl::OkStatus();
  }
  const Axes axes = AxesOf(from, to, to);
  const bool casts = from.dtype != to.dtype;
  if (!casts && axes.size() == 1 && IsRun(axes[0], SizeOf(from.dtype))) {
    return AddRun(from, to, from.bytes());
  }

  kernels::Conversion job{.from = from.data,
                          .to = to.data,
                          .size = static_cast<uint8_t>(casts ? 0 : SizeOf(from.dtype)),
                          .from_kind = FloatKindOf(from.dtype),
                          .to_kind = FloatKindOf(to.dtype)};
  const size_t inner = std::min<size_t>(axes.size(), kernels::kAxes);
  for (size_t a = 0; a < inner; ++a) {
    job.counts[a] = static_cast<uint32_t>(axes[a].count);
    job.from_strides[a] = axes[a].from;
    job.to_strides[a] = axes[a].to;
  }
  // A target in host memory is packed, so each job fills a stretch of it. Of a source there, all
  // jobs name the whole.
  const Region& host = from.device == nullptr ? from : to;
  const int64_t reach = Reach(host.box.shape, host.strides) * SizeOf(host.dtype);
  const bool narrows = casts && OverflowLimit(to.dtype) < OverflowLimit(from.dtype);
  return Repeat(job, std::span(axes).subspan(inner), [&](const kernels::Conversion& one) {
    GpuBatch::Route route = RouteOf(from, to, reach);
    if (route.way == GpuBatch::Way::kToHost) {
      route.host.start = reinterpret_cast<int64_t>(one.to);
      route.host.stop = route.host.start + ElementsOf(one) * SizeOf(to.dtype);
    }
    uint64_t* flag = nullptr;
    if (narrows) {
      SK_ASSIGN_OR_RETURN(flag, NewFlag(route.device, key, to.dtype));
    }
    busy_.Add(route.device);
    return batch_.Add(route, one, flag);
  });
}

void Copier::OnHost(const Path* key, DType dtype, absl::FunctionRef<void(const Caster*)> copy) {
  const CastWatch watch(caster_);
  copy(&watch);
  if (watch.overflowed && overflow_.ok()) overflow_ = Overflow(key, dtype);
}

absl::Status Copier::CopyThroughHost(const Region& from, const Region& to, const Path* key) {
  SK_RETURN_IF_ERROR(NeedStaging(DeviceOf(from, to)));
  const int64_t most = kHalf / std::max(SizeOf(from.dtype), SizeOf(to.dtype));
  const int64_t total = from.box.Volume();
  for (int64_t start = 0; start < total; start += most) {
    for (const Box& slab : FlatRangeBoxes(from.box, {start, std::min(total, start + most)})) {
      const Region source = from.Part(slab);
      const Region target = to.Part(slab);
      const Region before = from.device == nullptr ? source : Mirror(source, staging());
      const Region after = to.device == nullptr ? target : Mirror(target, staging() + kHalf);
      if (from.device != nullptr) SK_RETURN_IF_ERROR(EnqueueRows(source, before));
      // This also waits for the previous slab to leave the second half of the staging buffer.
      SK_RETURN_IF_ERROR(Wait());
      OnHost(key, to.dtype, [&](const Caster* caster) { CopyBox(slab, before, after, caster); });
      if (to.device != nullptr) SK_RETURN_IF_ERROR(EnqueueRows(after, target));
    }
  }
  return absl::OkStatus();
}

absl::Status Copier::Copy(const Box& box, const Region& from, const Region& to, const Path* key) {
  if (from.device == nullptr && to.device == nullptr) {
    OnHost(key, to.dtype, [&](const Caster* caster) { CopyBox(box, from, to, caster); });
    return absl::OkStatus();
  }
  const bool reachable = from.device == nullptr ? from.buffered
                         : to.device == nullptr ? to.buffered
                                                : from.device == to.device;
  if (!reachable) return CopyThroughHost(from.Part(box), to.Part(box), key);
  const bool same_type = from.dtype == to.dtype;
  if (!from.may_vanish &&
      (same_type || (IsOrdinaryFloat(from.dtype) && IsOrdinaryFloat(to.dtype))) &&
      (to.device != nullptr || IsPacked(box.shape, to.strides)) &&
      batch_.CanUse(DeviceOf(from, to))) {
    return Convert(from.Part(box), to.Part(box), key);
  }
  if (same_type && IsRun(JoinAxes(box.shape, from, to)[0], SizeOf(from.dtype))) {
    return EnqueueRows(from.Part(box), to.Part(box));
  }
  return CopyThroughHost(from.Part(box), to.Part(box), key);
}

absl::Status Copier::Pack(const Region& from, const Box& piece, Range elements, std::byte* out) {
  if (from.device == nullptr) {
    shardkeep::Pack(from, piece, elements, out);
    return absl::OkStatus();
  }
  const int64_t size = SizeOf(from.dtype);
  if (!from.may_vanish && IsPacked(piece.shape, from.strides) && batch_.CanUse(from.device)) {
    return AddRun({.data = from.At(piece.offset) + elements.start * size, .device = from.device},
                  {.data = out}, elements.size() * size);
  }
  for (const Box& run : FlatRangeBoxes(piece, elements)) {
    SK_RETURN_IF_ERROR(Copy(run, from, Region::InBuffer(run, out, from.dtype)));
    out += run.Volume() * size;
  }
  return absl::OkStatus();
}

absl::Status Copier::Unpack(const std::byte* in, DType dtype, const Box& piece, Range elements,
                            const Region& to, const Path* key) {
  if (to.device == nullptr) {
    OnHost(key, to.dtype, [&](const Caster* caster) {
      shardkeep::Unpack(in, dtype, piece, elements, to, caster);
    });
    return absl::OkStatus();
  }
  const int64_t size = SizeOf(dtype);
  if (dtype == to.dtype && piece == to.box && IsPacked(piece.shape, to.strides) &&
      batch_.CanUse(to.device)) {
    return AddRun({.data = const_cast<std::byte*>(in)},
                  {.data = to.data + elements.start * size, .device = to.device},
                  elements.size() * size);
  }
  for (const Box& run : FlatRangeBoxes(piece, elements)) {
    if (const std::optional<Box> wanted = Intersect(run, to.box)) {
      SK_RETURN_IF_ERROR(
          Copy(*wanted, Region::InBuffer(run, const_cast<std::byte*>(in), dtype), to, key));
    }
    in += run.Volume() * size;
  }
  return absl::OkStatus();
}

absl::Status Copier::Wait() {
  absl::Status status = Flush();
  status.Update(busy_.Wait());
  for (size_t i = 0; status.ok() && overflow_.ok() && i < narrowings_.size(); ++i) {
    if (flags()[i] != 0) overflow_ = Overflow(narrowings_[i].key, narrowings_[i].dtype);
  }
  narrowings_.clear();
  return status;
}

absl::Status Copier::Finish() {
  SK_RETURN_IF_ERROR(Wait());
  return overflow_;
}

absl::StatusOr<BusyGpus> Copier::Release() {
  if (staging_ || !overflow_.ok()) SK_RETURN_IF_ERROR(Finish());
  SK_RETURN_IF_ERROR(Flush());
  return std::move(busy_);
}

}  // namespace shardkeep
