// Describes how another tool has stored a tensor's elements, and reads them in row-major order. The
// formats' readers make the descriptions. ForeignReader and torch/copy_comparison.cc read through
// them.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "shardkeep/planner/dtype.h"
#include "shardkeep/storage/foreign/compression.h"

namespace shardkeep {

// A strided view of a storage, which is a byte range of a file and may be compressed. Whoever makes
// one must have checked that all its elements lie within the storage.
struct StoredElements {
  // The range of the file that holds the storage.
  Packed storage;
  // The offset of the first element, in bytes from the start of the decompressed storage.
  int64_t start = 0;
  DType dtype = DType::kUInt8;
  Dims shape;
  // The strides, counted in elements. None is negative.
  Dims strides;
  bool big_endian = false;
  // Whether the values are the conjugates, or the negatives, of the stored numbers. torch keeps
  // both as flags of a view, and does not change the storage.
  bool conjugated = false;
  bool negated = false;

  // Returns whether the elements are one row-major range of the file that needs no conversion.
  bool IsPlain() const;
  // Returns the number of bytes from the start of the first element to the end of the last.
  int64_t Span() const;
  // Returns a string that is equal for views that would take the same elements of one storage. It
  // does not identify the storage.
  std::string Identity() const;
};

// Reads the range `elements` of the view, counted in row-major order, into `out`. Applies the byte
// order, conjugation and negation. `source` is the view's file or, if the storage is compressed,
// the decompressed storage: see ForeignReader::SourceOf.
absl::Status Gather(const StoredElements& stored, ReadFile& source, Range elements,
                    std::span<std::byte> out);

}  // namespace shardkeep
