#include "shardkeep/dcp/pipeline/reader.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/pipeline/copier.h"
#include "shardkeep/dcp/pipeline/in_flight.h"

namespace shardkeep {
namespace {

// Checks `data`, which is whole blocks of the task's file from `offset` on, against their
// checksums. The error names the keys in the damaged block.
absl::Status Check(CheckpointReader& checkpoint, const ReadTask& task, int64_t offset,
                   std::span<const std::byte> data) {
  SK_ASSIGN_OR_RETURN(const std::optional<Range> block,
                      checkpoint.FindDamage(task.file, offset, data));
  if (!block) return absl::OkStatus();
  std::vector<std::string> keys;
  for (const Segment& segment : task.segments) {
    const int entry = segment.request->entry;
    if (entry < 0 || segment.bytes.stop <= block->start || segment.bytes.start >= block->stop) {
      continue;
    }
    std::string key = Quoted(checkpoint.catalog().entries[entry].path);
    if (keys.empty() || keys.back() != key) keys.push_back(std::move(key));
  }
  return checkpoint.Blame(
      task.file, absl::DataLossError(absl::StrCat("the checksum of bytes ", block->start, " to ",
                                                  block->stop - 1, " does not match",
                                                  keys.empty() ? "" : ", in " + ListSome(keys))));
}

// Records the CRC of `bytes` of the task's file, if the format has CRCs. `data` holds those bytes,
// and one segment wants them.
void NoteCrc(CheckpointReader& checkpoint, const ReadTask& task, Range bytes,
             const std::byte* data) {
  if (!checkpoint.summary().has_crcs || bytes.size() <= 0) return;
  checkpoint.crcs().Note(task.file, bytes.start, std::span(data, bytes.size()));
}

// Runs one task, a window at a time. Data that is in the page cache is read by the window, where
// possible straight into its tensor. Other data is first read whole, in one request to storage.
// The caller must finish the copier.
class TaskReader {
 public:
  TaskReader(CheckpointReader& checkpoint, const ReadTask& task, const Buffer& buffer,
             Copier& copier, const Viewer* viewer = nullptr)
      : checkpoint_(checkpoint), task_(task), buffer_(buffer), copier_(copier), viewer_(viewer) {}

  absl::Status Run() {
    SK_ASSIGN_OR_RETURN(file_, checkpoint_.Handle(task_.file));
    // A task that only checks bytes must read them from storage, not from the page cache.
    const bool only_checking =
        viewer_ == nullptr && task_.segments[0].request->into.data == nullptr;
    // A copy to a GPU is still under way when the next window is read, so the windows of such a
    // task cannot share one place in the buffer.
    const bool for_device = std::ranges::any_of(task_.segments, [](const Segment& segment) {
      return segment.request->into.device != nullptr;
    });
    const bool cached = !only_checking && task_.bytes.size() > kWindowSize &&
                        file_->IsCached(task_.bytes.start, task_.bytes.size());
    whole_ = for_device || !cached;
    if (whole_) {
      const bool bypass = only_checking || (!cached && IsAllMine());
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
  // Returns whether the task's bytes are unlikely to be wanted again, by this rank or by another on
  // its machine.
  bool IsAllMine() const {
    return task_.bytes.size() > kWindowSize &&
           std::ranges::all_of(task_.segments, [](const Segment& segment) {
             const ReadRequest& request = *segment.request;
             return !request.shared &&
                    IsPacked(request.Wanted().shape, RowMajorStrides(request.piece.shape));
           });
  }

  // Returns the elements of a segment that start in a window, as bytes of the file.
  static Range Share(const Segment& segment, Range window) {
    return {std::max(segment.bytes.start, NextElement(*segment.request, window.start)),
            std::min(segment.bytes.stop, NextElement(*segment.request, window.stop))};
  }

  // Returns the address in the request's region where `bytes` of the file belong, if they go there
  // unchanged and in one run. Returns null if not.
  static std::byte* Landing(const ReadRequest& request, Range bytes) {
    const Region& into = request.into;
    if (into.data == nullptr || into.dtype != request.dtype) return nullptr;
    const Box wanted = request.Wanted();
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
        NoteCrc(checkpoint_, task_, bytes, landing);
        return Check(checkpoint_, task_, bytes.start, out);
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
      if ((request.into.data == nullptr && viewer_ == nullptr) || bytes.size() <= 0) continue;
      const std::byte* const first = data + (bytes.start - window.start);
      const int64_t size = SizeOf(request.dtype);
      const Range elements{(bytes.start - request.extent.offset) / size,
                           (bytes.stop - request.extent.offset) / size};
      if (viewer_ != nullptr) {
        (*viewer_)(request, std::span(first, bytes.size()));
      } else {
        SK_RETURN_IF_ERROR(copier_.Unpack(first, request.dtype, request.piece, elements,
                                          request.into, request.key));
      }
      NoteCrc(checkpoint_, task_, bytes, first);
    }
    // The checksum comes last, because the copy has brought the window into the CPU's cache.
    return Check(checkpoint_, task_, window.start, std::span(data, window.size()));
  }

  CheckpointReader& checkpoint_;
  const ReadTask& task_;
  const Buffer& buffer_;
  Copier& copier_;
  const Viewer* viewer_;
  std::shared_ptr<ReadFile> file_;
  // Whether the buffer holds all of the task's bytes.
  bool whole_ = false;
};

}  // namespace

absl::Status ReadInParallel(CheckpointReader& checkpoint, const ReadPlan& plan, Workers& workers,
                            const Caster* caster) {
  // With a GPU, each thread counts for its buffer, its copier's, and one in the backlog.
  const int buffers = plan.device == nullptr ? 1 : 3;
  Backlog backlog(workers.ThreadsFor(buffers));
  SK_RETURN_IF_ERROR(
      workers.ForEach(std::ssize(plan.tasks), buffers, [&](int64_t t) -> absl::Status {
        SK_ASSIGN_OR_RETURN(Buffer buffer, Buffer::For(plan.device));
        Copier copier(caster);
        SK_RETURN_IF_ERROR(TaskReader(checkpoint, plan.tasks[t], buffer, copier).Run());
        SK_RETURN_IF_ERROR(plan.device == nullptr ? copier.Finish() : backlog.Add(copier, &buffer));
        workers.Advance(plan.tasks[t].bytes.size());
        return absl::OkStatus();
      }));
  return backlog.Finish();
}

absl::Status ViewInParallel(CheckpointReader& checkpoint, const ReadPlan& plan, Workers& workers,
                            const Viewer& viewer) {
  return workers.ForEach(std::ssize(plan.tasks), 1, [&](int64_t t) {
    const Buffer buffer;
    Copier unused;
    SK_RETURN_IF_ERROR(TaskReader(checkpoint, plan.tasks[t], buffer, unused, &viewer).Run());
    workers.Advance(plan.tasks[t].bytes.size());
    return absl::OkStatus();
  });
}

absl::Status ReadHere(CheckpointReader& checkpoint, std::span<const ReadRequest> requests,
                      const Caster* caster) {
  SK_ASSIGN_OR_RETURN(const ReadPlan plan, PlanReads(checkpoint, requests));
  const Buffer buffer;
  for (const ReadTask& task : plan.tasks) {
    Copier copier(caster);
    SK_RETURN_IF_ERROR(TaskReader(checkpoint, task, buffer, copier).Run());
    SK_RETURN_IF_ERROR(copier.Finish());
  }
  return absl::OkStatus();
}

absl::Status ReadBlocks(CheckpointReader& checkpoint, const ReadTask& task, std::byte* out) {
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> file, checkpoint.Handle(task.file));
  const Range bytes = task.bytes;
  const bool cold = bytes.size() > kWindowSize && !file->IsCached(bytes.start, bytes.size());
  const int64_t step = cold ? bytes.size() : kWindowSize;
  for (int64_t start = bytes.start; start < bytes.stop; start += step) {
    const std::span<std::byte> part(out + (start - bytes.start),
                                    std::min(step, bytes.stop - start));
    SK_RETURN_IF_ERROR(file->ReadAt(start, part, cold ? Caching::kBypass : Caching::kUse));
    SK_RETURN_IF_ERROR(Check(checkpoint, task, start, part));
  }
  for (const Segment& segment : task.segments) {
    NoteCrc(checkpoint, task, segment.bytes, out + (segment.bytes.start - bytes.start));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
