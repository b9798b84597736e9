// What to read from a checkpoint's files, and how those reads are cut into tasks. LeafRef makes the
// requests of loads, conversions and comparisons. The functions in reader.h run the tasks, and the
// exchange passes requests between ranks.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/region.h"
#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// A request to copy the overlap of a stored piece and a region of memory into that region.
struct ReadRequest {
  // The catalog entry to name in an error, or -1.
  int entry = -1;
  // Where the piece is stored, which box of the tensor it holds, and its dtype in the file.
  Extent extent;
  Box piece;
  DType dtype = DType::kUInt8;
  // Where the elements go. If its `data` is null, the bytes are only read and checked.
  Region into;
  // Whether other ranks are likely to read the same bytes, so that they are worth caching.
  bool shared = false;

  // `entry`, `piece`, `part` and `writer` together name the data without its extent, which only a
  // rank that has the files can know. `part` is 0, except for leaf k of a PerRank's subtree, where
  // it is k + 1 (see Record). `writer` is the rank that wrote the piece, according to the catalog.
  int part = 0;
  int writer = 0;
  // For a plain value: where its bytes go, once WantBytes has been told how many there are. Null
  // for a tensor.
  std::string* bytes = nullptr;
  // For a tensor: its key, to name in the error if a cast overflows.
  const Path* key = nullptr;
  // If not null, the request is for every piece of copy `copy` of this entry that overlaps `into`,
  // and has no `piece` or `writer`. Only an exchange takes such requests, and splits them.
  const Entry* unsplit = nullptr;
  int copy = 0;

  // Returns a request to copy all the bytes of `extent` to `out`, or only to check them if `out` is
  // null.
  static ReadRequest Raw(int entry, const Extent& extent, std::byte* out);
  // Turns this request into one for `size` raw bytes. If `bytes` is set, resizes that string and
  // makes it the target.
  void WantBytes(int64_t size);

  // Returns the overlap of `piece` and `into`, which must not be empty.
  Box Wanted() const { return Intersect(piece, into.box).value_or(Box()); }
};

// Sets `request.extent` by looking up the request's entry, part, writer and piece in `checkpoint`.
absl::Status Locate(CheckpointReader& checkpoint, ReadRequest& request);

// Returns a GPU that one of the requests copies to, or null if all go to host memory.
Device* AnyDevice(std::span<const ReadRequest> requests);

// A range of a file that holds whole elements of one request's piece. The request wants some or all
// of those elements.
struct Segment {
  const ReadRequest* request = nullptr;
  Range bytes;
};

// One unit of reading: consecutive blocks of one file that fit in a Buffer.
struct ReadTask {
  int file = 0;
  Range bytes;
  // The segments that lie in those blocks, ordered by their first byte.
  std::span<const Segment> segments;
};

// The tasks that serve a list of requests. A plan must not be copied, and the requests must outlive
// it: the tasks point into `segments`, and the segments point to the requests.
struct ReadPlan {
  std::vector<Segment> segments;
  std::vector<ReadTask> tasks;
  // The total size of the tasks.
  int64_t bytes = 0;
  // A GPU that one of the requests copies to, or null if all go to host memory.
  Device* device = nullptr;
};

// Returns the size of a cell. Each file is divided into cells of about one buffer, and all the
// elements of a task start in the cell in which the task starts.
int64_t CellSize(const CheckpointReader& checkpoint);

// Returns the tasks for `requests`, whose extents must be set. Each block that has a wanted element
// is in one task. No other block is read, except that on an object store a task also spans small
// gaps, to save requests.
absl::StatusOr<ReadPlan> PlanReads(CheckpointReader& checkpoint,
                                   std::span<const ReadRequest> requests);

// Returns the file offset of the first element of a request's piece that starts at or after
// `offset`. Other tools' files may have elements that cross block boundaries.
int64_t NextElement(const ReadRequest& request, int64_t offset);

}  // namespace shardkeep
