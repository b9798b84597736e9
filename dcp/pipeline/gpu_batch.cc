#include "shardkeep/dcp/pipeline/gpu_batch.h"

#include <algorithm>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/buffer.h"

namespace shardkeep {
namespace {

// A gap of this size takes about as long to cross PCIe as another copy takes to begin.
constexpr int64_t kWidestGap = 256 << 10;
// Within a GPU, a run of this size is worth a copy of its own.
constexpr int64_t kLargeRun = 1 << 20;

// Returns the place in the scratch memory that stands for `host`, an address in a Buffer.
template <typename Pointer>
std::byte* InScratch(const Workbench& bench, Pointer host) {
  return bench.scratch() + reinterpret_cast<uintptr_t>(host) % kBufferSize;
}

template <typename Job>
void Redirect(const Workbench& bench, GpuBatch::Way way, Job& job) {
  if (way == GpuBatch::Way::kToHost) job.to = InScratch(bench, job.to);
  if (way == GpuBatch::Way::kFromHost) job.from = InScratch(bench, job.from);
}

RowCopy CopyOf(const void* from, void* to, int64_t size, GpuBatch::Way way) {
  return {.from = static_cast<const std::byte*>(from),
          .to = static_cast<std::byte*>(to),
          .width = size,
          .from_host = way == GpuBatch::Way::kFromHost,
          .to_host = way == GpuBatch::Way::kToHost};
}

uint64_t* FlagsOf(const Workbench& bench) {
  return reinterpret_cast<uint64_t*>(bench.scratch() + kBufferSize);
}

}  // namespace

bool GpuBatch::CanUse(Device* device) {
  if (std::exchange(asked_, device) != device) found_ = device->workbench();
  return found_ != nullptr;
}

absl::Status GpuBatch::Join(const Route& route) {
  const Range host = route_.host;
  const int64_t gap = std::max(route.host.start - host.stop, host.start - route.host.stop);
  const bool is_near =
      host.start / kBufferSize == route.host.start / kBufferSize && gap <= kWidestGap;
  const bool keeps_others = route.way == Way::kFromHost || overwrites_gaps_ || gap == 0;
  if (route.device == route_.device && route.way == route_.way &&
      (route.way == Way::kWithin || (is_near && keeps_others))) {
    route_.host = {std::min(host.start, route.host.start), std::max(host.stop, route.host.stop)};
    return absl::OkStatus();
  }
  SK_RETURN_IF_ERROR(Flush());
  route_ = route;
  bench_ = found_;
  return absl::OkStatus();
}

absl::Status GpuBatch::Add(const Route& route, const kernels::Run& run) {
  if (route.way == Way::kWithin && run.size >= kLargeRun) {
    return route.device->Enqueue(CopyOf(run.from, run.to, run.size, route.way));
  }
  SK_RETURN_IF_ERROR(Join(route));
  kernels::Run next = run;
  Redirect(*bench_, route.way, next);
  // The windows of one tensor become one run again, which needs no kernel if it stays alone.
  const auto continues = [&](const void* last, const void* start) {
    return static_cast<const std::byte*>(last) + runs_.back().size == start;
  };
  if (route.way != Way::kWithin && !runs_.empty() && continues(runs_.back().from, next.from) &&
      continues(runs_.back().to, next.to)) {
    runs_.back().size += next.size;
  } else {
    runs_.push_back(next);
  }
  return absl::OkStatus();
}

absl::Status GpuBatch::Add(const Route& route, kernels::Conversion job, uint64_t* flag) {
  SK_RETURN_IF_ERROR(Join(route));
  if (flag != nullptr) {
    job.overflow = FlagsOf(*bench_) + flags_.size();
    flags_ = {flag - flags_.size(), flags_.size() + 1};
  }
  Redirect(*bench_, route.way, conversions_.emplace_back(job));
  return absl::OkStatus();
}

absl::Status GpuBatch::Queue() {
  const auto& [device, way, bytes] = route_;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it was a pointer.
  auto* const host = reinterpret_cast<std::byte*>(bytes.start);
  const auto cross = [&](const void* from, void* to) {
    return route_.device->Enqueue(CopyOf(from, to, route_.host.size(), route_.way));
  };
  if (runs_.size() == 1 && conversions_.empty() && way != Way::kWithin) {
    return way == Way::kToHost ? cross(runs_[0].from, host) : cross(host, runs_[0].to);
  }

  const std::scoped_lock lock(bench_->scratch_mutex);
  auto* const flags = reinterpret_cast<std::byte*>(FlagsOf(*bench_));
  const auto flag_bytes = static_cast<int64_t>(flags_.size_bytes());
  if (way == Way::kFromHost) SK_RETURN_IF_ERROR(cross(host, InScratch(*bench_, host)));
  if (flag_bytes > 0) SK_RETURN_IF_ERROR(bench_->Zero(flags, flag_bytes));
  SK_RETURN_IF_ERROR(bench_->Launch(runs_));
  SK_RETURN_IF_ERROR(bench_->Launch(conversions_));
  if (way == Way::kToHost) SK_RETURN_IF_ERROR(cross(InScratch(*bench_, host), host));
  if (flag_bytes == 0) return absl::OkStatus();
  return device->Enqueue(CopyOf(flags, flags_.data(), flag_bytes, Way::kToHost));
}

absl::Status GpuBatch::Flush() {
  if (route_.device == nullptr) return absl::OkStatus();
  absl::Status status = Queue();
  route_ = {};
  runs_.clear();
  conversions_.clear();
  flags_ = {};
  return status;
}

}  // namespace shardkeep
