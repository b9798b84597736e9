// Decompresses byte ranges of a file, with deflate or zstd, and compresses strings with zstd. The
// readers in storage/foreign/ use it for zip members and DCP's compressed chunks, and
// dcp/comm/channel.cc for messages between ranks.
//
// A "run" here is a contiguous range of a file's bytes, and not a training run.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

// The largest size of one compressed run after decompression. A run is always decompressed whole.
inline constexpr int64_t kLargestUnpacked = int64_t{16} << 30;

// kStored means not compressed, as in zip's terms.
enum class Compression : uint8_t { kStored, kDeflate, kZstd };

// A run of a file, and how its contents are compressed.
struct Packed {
  Range bytes;
  Compression compression = Compression::kStored;
  // An upper bound on the size of the decompressed contents.
  int64_t most = kLargestUnpacked;
  // The CRC-32 of the decompressed contents, or 0 if the format records none.
  uint32_t crc = 0;
};

// Returns the run's contents, decompressed if they are compressed. Returns DataLoss if they are
// more than `most` bytes. The run's CRC is not checked.
absl::StatusOr<std::string> Unpack(ReadFile& file, const Packed& run, int64_t most);
// Receives the decompressed contents of a run, a little at a time and in order.
using Sink = absl::FunctionRef<absl::Status(std::string_view)>;
// Decompresses a run, which must be compressed, into `sink`. Returns DataLoss if the contents are
// more than `most` bytes. The run's CRC is not checked.
absl::Status UnpackTo(ReadFile& file, const Packed& run, int64_t most, Sink sink);

// Returns `contents` as a zstd frame, compressed at a fast level. Unpack reads it back as
// Compression::kZstd.
absl::StatusOr<std::string> Compress(std::string_view contents);

// Returns a file in memory that has these contents.
std::shared_ptr<ReadFile> FileOf(std::string contents);

}  // namespace shardkeep
