// What to read from a checkpoint's files, and how that is cut into tasks.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/region.h"
#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

// The overlap of a stored piece with a region is copied into the region.
struct ReadRequest {
  // The catalog entry to name in an error, or -1.
  int entry = -1;
  Extent extent;
  Box piece;
  DType dtype = DType::kUInt8;
  // With null data, the bytes are only read and checked.
  Region into;
  // Whether other ranks are likely to read the same bytes, so that they are worth caching.
  bool shared = false;

  // With `entry` and `piece`, these name the data without its extent, which only a rank that has
  // the files can know. `part` is as in Record, and `writer` is the rank that the catalog gives.
  int part = 0;
  int writer = 0;
  // For a plain value: where its bytes go, once it is known how many there are.
  std::string* bytes = nullptr;
  // For a tensor: its key, for the error of a cast.
  const Path* key = nullptr;

  // For all the bytes of an extent.
  static ReadRequest Raw(int entry, const Extent& extent, std::byte* out);
  // Makes it a request for `size` bytes, into `bytes` if that is set.
  void WantBytes(int64_t size);

  // The elements that it wants. There must be some.
  Box Wanted() const { return Intersect(piece, into.box).value_or(Box()); }
};

// Sets the extent of a request from its name.
absl::Status Locate(CheckpointReader& checkpoint, ReadRequest& request);

// A GPU that one of the requests is for, or null.
Device* AnyDevice(std::span<const ReadRequest> requests);

// Bytes of a file, whole elements, that a request needs some of.
struct Segment {
  const ReadRequest* request = nullptr;
  Range bytes;
};

// Consecutive blocks that fit in a buffer.
struct ReadTask {
  int file = 0;
  Range bytes;
  // Ordered by start.
  std::span<const Segment> segments;
};

// Not to be copied: the tasks point into the segments, and those into the requests.
struct ReadPlan {
  std::vector<Segment> segments;
  std::vector<ReadTask> tasks;
  int64_t bytes = 0;
  // As for AnyDevice.
  Device* device = nullptr;
};

// Files are divided into cells of this size, and a task starts in the cell of all its elements.
int64_t CellSize(const CheckpointReader& checkpoint);

// Each block that has a wanted element is in one task. No other block is in any, except in the
// small gaps between those of an object.
absl::StatusOr<ReadPlan> PlanReads(CheckpointReader& checkpoint,
                                   std::span<const ReadRequest> requests);

// The offset of the first element of a request's piece that starts at or after `offset`. Other
// tools' files may have elements that cross block boundaries.
int64_t NextElement(const ReadRequest& request, int64_t offset);

}  // namespace shardkeep
