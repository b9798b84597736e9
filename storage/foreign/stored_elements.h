// A tensor's elements as another tool has stored them, and reading them in row-major order.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "shardkeep/planner/dtype.h"
#include "shardkeep/storage/foreign/compression.h"

namespace shardkeep {

// The elements lie within the storage.
struct StoredElements {
  // The run of a file that has them.
  Packed storage;
  // Of the first, in bytes of the unpacked storage.
  int64_t start = 0;
  DType dtype = DType::kUInt8;
  Dims shape;
  // In elements, and not negative.
  Dims strides;
  bool big_endian = false;
  // torch keeps these two as flags of a view.
  bool conjugated = false;
  bool negated = false;

  // Whether they are one run of the file's own bytes, which need no change.
  bool IsPlain() const;
  // The bytes from the start of the first to the end of the last.
  int64_t Span() const;
  // Equal for views that would take the same elements of one storage.
  std::string Identity() const;
};

// Puts these of the elements, in row-major order, into `out`. `source` is their file, or, if their
// storage is compressed, what that holds.
absl::Status Gather(const StoredElements& stored, ReadFile& source, Range elements,
                    std::span<std::byte> out);

}  // namespace shardkeep
