// The layout of a file that is about to be written, in any format. ShardOf makes one for a native
// shard file, the writers in storage/foreign/ make those of exports, and FileWriter
// (dcp/pipeline/writer.h) fills them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardkeep/storage/record.h"

namespace shardkeep {

// Says where a file's records lie, and what its format puts around them. For each byte range of the
// file, the writer fills a buffer with the records' bytes, calls Digest and then Frame, and writes
// the buffer. Several threads do so at once, for different ranges.
class OutputFile {
 public:
  virtual ~OutputFile() = default;

  virtual std::string name() const = 0;
  // Returns the size of the file without its trailer.
  virtual int64_t size() const = 0;
  // Returns the file's records, ordered by offset. Each offset is a multiple of the size of an
  // element.
  virtual std::span<const Record> records() const = 0;

  // Takes the checksums of `data`, the contents of the range `bytes` of the file. The range starts
  // at a multiple of 256 KiB, and `data` has zeros between the records.
  virtual void Digest(Range bytes, const std::byte* data) = 0;
  // Returns whether Frame must wait until all earlier bytes of the file have been digested.
  virtual bool frames_in_order() const { return false; }
  // Writes the format's own bytes, such as headers, into the buffer for a range of the file.
  virtual void Frame(Range /*bytes*/, std::byte* /*data*/) const {}
  // Returns the bytes that follow the first size() bytes. Called once all of those are digested.
  virtual std::string Trailer() { return ""; }

  // Returns the records that overlap the range `bytes`.
  std::span<const Record> RecordsIn(Range bytes) const;
};

using OutputFiles = std::vector<std::unique_ptr<OutputFile>>;

}  // namespace shardkeep
