// Runs of a file that may be compressed.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

// The most that one compressed run may hold. It is unpacked whole.
inline constexpr int64_t kLargestUnpacked = int64_t{16} << 30;

enum class Compression : uint8_t { kStored, kDeflate, kZstd };

struct Packed {
  Range bytes;
  Compression compression = Compression::kStored;
  // What it holds is no larger.
  int64_t most = kLargestUnpacked;
  // Of what it holds, or 0 if it has none.
  uint32_t crc = 0;
};

// What the run holds. DataLoss if that is more than `most` bytes.
absl::StatusOr<std::string> Unpack(ReadFile& file, const Packed& run, int64_t most);
// The same for a compressed run, which is handed to `sink` a little at a time.
using Sink = absl::FunctionRef<absl::Status(std::string_view)>;
absl::Status UnpackTo(ReadFile& file, const Packed& run, int64_t most, Sink sink);

// A frame for Packing::kZstd, made quickly.
absl::StatusOr<std::string> Compress(std::string_view contents);

// A file that has these contents.
std::shared_ptr<ReadFile> FileOf(std::string contents);

}  // namespace shardkeep
