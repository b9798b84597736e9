// A file that is about to be written, in any format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardkeep/storage/record.h"

namespace shardkeep {

// Where its records lie, and what its format puts around them. A writer fills a buffer with some
// bytes of the records, digests it, frames it, and writes it, on several threads at once.
class OutputFile {
 public:
  virtual ~OutputFile() = default;

  virtual std::string name() const = 0;
  // Without the trailer.
  virtual int64_t size() const = 0;
  // Ordered by offset, which is a multiple of the size of an element.
  virtual std::span<const Record> records() const = 0;

  // Takes checksums. `bytes` start at a multiple of 256 KiB, and have zeros between the records.
  virtual void Digest(Range bytes, const std::byte* data) = 0;
  // Whether Frame must wait until all earlier bytes have been digested.
  virtual bool frames_in_order() const { return false; }
  // Adds the format's own bytes.
  virtual void Frame(Range /*bytes*/, std::byte* /*data*/) const {}
  // What follows, once all has been digested.
  virtual std::string Trailer() { return ""; }

  // The records that have any of these bytes.
  std::span<const Record> RecordsIn(Range bytes) const;
};

using OutputFiles = std::vector<std::unique_ptr<OutputFile>>;

}  // namespace shardkeep
