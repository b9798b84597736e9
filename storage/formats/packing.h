// Runs of a file that may be compressed.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

// The most that one compressed run may hold. It is unpacked whole, in memory.
inline constexpr int64_t kLargestUnpacked = int64_t{16} << 30;

enum class Packing : uint8_t { kStored, kDeflate, kZstd };

struct Packed {
  Range bytes;
  Packing packing = Packing::kStored;
  // What it holds is no larger.
  int64_t most = kLargestUnpacked;
};

// What the run holds. DataLoss if that is more than `most` bytes.
absl::StatusOr<std::string> Unpack(ReadFile& file, const Packed& run, int64_t most);

// A frame for Packing::kZstd, made quickly.
absl::StatusOr<std::string> Compress(std::string_view contents);

// A file that has these contents.
std::shared_ptr<ReadFile> FileOf(std::string contents);

}  // namespace shardkeep
