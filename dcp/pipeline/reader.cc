#include "shardkeep/dcp/pipeline/reader.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"

namespace shardkeep {
namespace {

// A request that has a segment always wants something.
Box WantedBy(const ReadRequest& request) {
  return Intersect(request.piece, request.into.box).value_or(Box());
}

// Runs one task, a window at a time. Data that is in the page cache is read by the window, where
// possible straight into its tensor. Other data is first read whole, in one request to the device.
class TaskReader {
 public:
  TaskReader(Checkpoint& checkpoint, const ReadTask& task, const Backend* backend)
      : checkpoint_(checkpoint), task_(task), backend_(backend) {}

  absl::Status Run() {
    SK_ASSIGN_OR_RETURN(file_, checkpoint_.Handle(task_.file));
    // A check of the stored bytes must not be answered from memory.
    const bool only_checking = task_.segments[0].request->into.data == nullptr;
    whole_ = only_checking || task_.bytes.size() <= kWindowSize ||
             !file_->IsCached(task_.bytes.start, task_.bytes.size());
    if (whole_) {
      const bool bypass = only_checking || IsAllMine();
      SK_RETURN_IF_ERROR(file_->ReadAt(task_.bytes.start, buffer_.first(task_.bytes.size()),
                                       bypass ? Caching::kBypass : Caching::kUse));
    }
    std::vector<Segment> active;
    auto next = task_.segments.begin();
    for (int64_t start = task_.bytes.start; start < task_.bytes.stop; start += kWindowSize) {
      const Range window{start, std::min(start + kWindowSize, task_.bytes.stop)};
      std::erase_if(active, [&](const Segment& segment) { return segment.bytes.stop <= start; });
      while (next != task_.segments.end() && next->bytes.start < window.stop)
        active.push_back(*next++);
      SK_RETURN_IF_ERROR(ReadWindow(window, active));
    }
    return absl::OkStatus();
  }

 private:
  // Whether the bytes are unlikely to be wanted again, by this rank or by another on its machine.
  bool IsAllMine() const {
    return task_.bytes.size() > kWindowSize &&
           std::ranges::all_of(task_.segments, [](const Segment& segment) {
             const ReadRequest& request = *segment.request;
             return !request.shared &&
                    IsPacked(WantedBy(request).shape, RowMajorStrides(request.piece.shape));
           });
  }

  // The elements of a segment that start in a window, as bytes of the file.
  static Range Share(const Segment& segment, Range window) {
    return {std::max(segment.bytes.start, NextElement(*segment.request, window.start)),
            std::min(segment.bytes.stop, NextElement(*segment.request, window.stop))};
  }

  // Where bytes of a request's piece go, if they go there unchanged and in one run; otherwise null.
  static std::byte* Landing(const ReadRequest& request, Range bytes) {
    const Region& into = request.into;
    if (into.data == nullptr || into.dtype != request.dtype) return nullptr;
    const Box wanted = WantedBy(request);
    const Dims strides = RowMajorStrides(request.piece.shape);
    if (!IsPacked(wanted.shape, strides) || !IsPacked(wanted.shape, into.strides)) return nullptr;
    const int64_t skipped = Displacement(request.piece.offset, wanted.offset, strides);
    return into.At(wanted.offset) +
           (bytes.start - request.extent.offset - skipped * SizeOf(request.dtype));
  }

  absl::Status ReadWindow(Range window, const std::vector<Segment>& segments) {
    if (!whole_ && segments.size() == 1 && segments[0].bytes.start <= window.start &&
        segments[0].bytes.stop >= window.stop) {
      const Range bytes = Share(segments[0], window);
      if (std::byte* landing = Landing(*segments[0].request, bytes)) {
        const std::span<std::byte> out(landing, bytes.size());
        SK_RETURN_IF_ERROR(file_->ReadAt(bytes.start, out, Caching::kUse));
        return Check(bytes.start, out);
      }
    }

    const std::byte* data = buffer_.data() + (whole_ ? window.start - task_.bytes.start : 0);
    if (!whole_) {
      int64_t stop = window.stop;
      for (const Segment& segment : segments) stop = std::max(stop, Share(segment, window).stop);
      SK_RETURN_IF_ERROR(
          file_->ReadAt(window.start, buffer_.first(stop - window.start), Caching::kUse));
    }

    for (const Segment& segment : segments) {
      const ReadRequest& request = *segment.request;
      const Range bytes = Share(segment, window);
      if (request.into.data == nullptr || bytes.size() <= 0) continue;
      const int64_t size = SizeOf(request.dtype);
      const Range elements{(bytes.start - request.extent.offset) / size,
                           (bytes.stop - request.extent.offset) / size};
      Scatter(data + (bytes.start - window.start), request.dtype, request.piece, elements,
              request.into, backend_);
    }
    // Last, because the copy has by now brought the window into the CPU's cache.
    return Check(window.start, std::span(data, window.size()));
  }

  absl::Status Check(int64_t offset, std::span<const std::byte> data) {
    SK_ASSIGN_OR_RETURN(const std::optional<Range> block,
                        checkpoint_.FindDamage(task_.file, offset, data));
    if (!block) return absl::OkStatus();
    std::vector<std::string> keys;
    for (const Segment& segment : task_.segments) {
      const int entry = segment.request->entry;
      if (entry < 0 || segment.bytes.stop <= block->start || segment.bytes.start >= block->stop) {
        continue;
      }
      std::string key = Quoted(checkpoint_.catalog().entries[entry].path);
      if (keys.empty() || keys.back() != key) keys.push_back(std::move(key));
    }
    return checkpoint_.Blame(task_.file,
                             absl::DataLossError(absl::StrCat(
                                 "the checksum of bytes ", block->start, " to ", block->stop - 1,
                                 " does not match", keys.empty() ? "" : ", in " + ListSome(keys))));
  }

  Checkpoint& checkpoint_;
  const ReadTask& task_;
  const Backend* backend_;
  std::shared_ptr<ReadFile> file_;
  Buffer buffer_;
  // Whether the buffer holds all of the task's bytes.
  bool whole_ = false;
};

}  // namespace

absl::Status ReadInParallel(Checkpoint& checkpoint, const ReadPlan& plan, Workers& workers,
                            const Backend* backend) {
  return workers.ForEach(std::ssize(plan.tasks), 1, [&](int64_t t) {
    SK_RETURN_IF_ERROR(TaskReader(checkpoint, plan.tasks[t], backend).Run());
    workers.Advance(plan.tasks[t].bytes.size());
    return absl::OkStatus();
  });
}

absl::Status ReadHere(Checkpoint& checkpoint, std::span<const ReadRequest> requests) {
  SK_ASSIGN_OR_RETURN(const ReadPlan plan, PlanReads(checkpoint, requests));
  for (const ReadTask& task : plan.tasks) {
    SK_RETURN_IF_ERROR(TaskReader(checkpoint, task, nullptr).Run());
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
