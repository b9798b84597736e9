#include "shardkeep/dcp/pipeline/read_plan.h"

#include <algorithm>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/buffer.h"

namespace shardkeep {
namespace {

// A request to an object store costs about as much as reading this many more bytes.
constexpr int64_t kLargestGap = 1 << 20;

// Cuts what one request wants into segments, with a cut at the end of each cell: a stretch of about
// 4 MiB of the file (see CellSize).
class Segmenter {
 public:
  Segmenter(const ReadRequest& request, int64_t block_size, int64_t cell, std::vector<Segment>& out)
      : request_(request),
        strides_(RowMajorStrides(request.piece.shape)),
        block_size_(block_size),
        cell_(cell),
        out_(out) {}

  // Adds segments that cover `box` from its first element to its last. If a gap between its rows
  // may hold a whole block, adds the rows one by one instead. The outermost dimension has the
  // widest gaps.
  void Add(Box box) {
    const int64_t size = SizeOf(request_.dtype);
    const int64_t reach = Reach(box.shape, strides_);
    const auto outer = std::ranges::find_if(box.shape, [](int64_t extent) { return extent > 1; });
    if (outer != box.shape.end()) {
      const size_t d = outer - box.shape.begin();
      const int64_t gap = *outer * strides_[d] - reach;
      if (gap * size >= block_size_) {
        for (int64_t count = std::exchange(*outer, 1); count > 0; --count, ++box.offset[d])
          Add(box);
        return;
      }
    }
    int64_t start =
        request_.extent.offset + Displacement(request_.piece.offset, box.offset, strides_) * size;
    const int64_t stop = start + reach * size;
    while (start < stop) {
      const int64_t cut = std::min(stop, NextElement(request_, RoundDown(start, cell_) + cell_));
      out_.push_back({&request_, {start, cut}});
      start = cut;
    }
  }

 private:
  const ReadRequest& request_;
  Dims strides_;
  int64_t block_size_;
  int64_t cell_;
  std::vector<Segment>& out_;
};

}  // namespace

ReadRequest ReadRequest::Raw(int entry, const Extent& extent, std::byte* out) {
  const Box bytes = Box::Whole({extent.size});
  return {entry, extent, bytes, DType::kUInt8, Region::Packed(bytes, out, DType::kUInt8)};
}

void ReadRequest::WantBytes(int64_t size) {
  if (bytes != nullptr) bytes->resize(size);
  piece = Box::Whole({size});
  dtype = DType::kUInt8;
  into = Region::Packed(piece, bytes == nullptr ? nullptr : AsWritableBytes(*bytes).data(), dtype);
}

absl::Status Locate(CheckpointReader& checkpoint, ReadRequest& request) {
  const Catalog& catalog = checkpoint.catalog();
  const bool boxed = catalog.entries.at(request.entry).kind == EntryKind::kTensor;
  SK_ASSIGN_OR_RETURN(request.extent,
                      checkpoint.Locate(catalog.StoredAs(request.entry), request.part,
                                        {request.writer, boxed ? request.piece : Box()}));
  return absl::OkStatus();
}

Device* AnyDevice(std::span<const ReadRequest> requests) {
  for (const ReadRequest& request : requests) {
    if (request.into.device != nullptr) return request.into.device;
  }
  return nullptr;
}

// In a format without checksums an element may cross the end of a cell, so the cell is smaller than
// a buffer to leave room for that element.
int64_t CellSize(const CheckpointReader& checkpoint) {
  return checkpoint.summary().has_checksums ? kBufferSize : kBufferSize - kWindowSize;
}

int64_t NextElement(const ReadRequest& request, int64_t offset) {
  const int64_t first = request.extent.offset;
  return first + RoundUp(std::max<int64_t>(offset - first, 0), SizeOf(request.dtype));
}

absl::StatusOr<ReadPlan> PlanReads(CheckpointReader& checkpoint,
                                   std::span<const ReadRequest> requests) {
  const int64_t cell = CellSize(checkpoint);
  ReadPlan plan{.device = AnyDevice(requests)};
  plan.segments.reserve(requests.size());
  std::vector<int64_t> block_sizes(checkpoint.summary().files.size(), 0);
  for (const ReadRequest& request : requests) {
    std::optional<Box> wanted = Intersect(request.piece, request.into.box);
    if (!wanted) continue;
    int64_t& block_size = block_sizes[request.extent.file];
    if (block_size == 0) {
      SK_ASSIGN_OR_RETURN(block_size, checkpoint.BlockSize(request.extent.file));
    }
    Segmenter(request, block_size, cell, plan.segments).Add(*std::move(wanted));
  }
  std::ranges::sort(plan.segments, {}, [](const Segment& segment) {
    return std::pair(segment.request->extent.file, segment.bytes.start);
  });

  const int64_t gap = checkpoint.summary().folder.store().HoldsObjects() ? kLargestGap : 0;
  for (const Segment& segment : plan.segments) {
    const int file = segment.request->extent.file;
    const Range blocks{RoundDown(segment.bytes.start, block_sizes[file]),
                       std::min(RoundUp(segment.bytes.stop, block_sizes[file]),
                                checkpoint.summary().files[file].data_size)};
    ReadTask* last = plan.tasks.empty() ? nullptr : &plan.tasks.back();
    const bool derived = checkpoint.summary().files[file].derived;
    if (last != nullptr && last->file == file &&
        blocks.start <= last->bytes.stop + (derived ? 0 : gap) &&
        blocks.start / cell == last->bytes.start / cell) {
      last->bytes.stop = std::max(last->bytes.stop, blocks.stop);
      last->segments = {last->segments.data(), last->segments.size() + 1};
    } else {
      plan.tasks.push_back({file, blocks, {&segment, 1}});
    }
  }
  for (const ReadTask& task : plan.tasks) plan.bytes += task.bytes.size();
  return plan;
}

}  // namespace shardkeep
