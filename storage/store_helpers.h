// Small helpers on top of Store and ReadFile, for the readers in storage/native/ and
// storage/foreign/ and for the code that scans run folders.
#pragma once

#include <algorithm>
#include <string>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

// Returns `size` bytes of `file` from `offset`, read through the cache.
inline absl::StatusOr<std::string> ReadString(ReadFile& file, int64_t offset, int64_t size) {
  std::string bytes(size, '\0');
  SK_RETURN_IF_ERROR(file.ReadAt(offset, AsWritableBytes(bytes), Caching::kUse));
  return bytes;
}

// Returns DataLoss unless `file` has `size` bytes from `offset`.
inline absl::Status CheckHasBytes(const ReadFile& file, int64_t offset, int64_t size) {
  const bool fits = offset >= 0 && offset <= file.size() && size <= file.size() - offset;
  return fits ? absl::OkStatus() : absl::DataLossError("it ends too soon");
}

// Returns the CRC-32 of `size` bytes of `file` from `offset`, which are read a little at a time.
inline absl::StatusOr<uint32_t> Crc32Of(ReadFile& file, int64_t offset, int64_t size) {
  constexpr int64_t kCrcStep = 1 << 20;
  uint32_t crc = 0;
  for (int64_t done = 0; done < size; done += kCrcStep) {
    SK_ASSIGN_OR_RETURN(const std::string part,
                        ReadString(file, offset + done, std::min(kCrcStep, size - done)));
    crc = Crc32(crc, AsBytes(part));
  }
  return crc;
}

inline absl::Status Absent(const std::string& path) {
  return absl::NotFoundError(Quoted(path) + " does not exist");
}

inline constexpr char kRivalTag[] = "shardkeep/rival_job";

// The error of a write that another job has undone. A call that meets it must not try again, since
// that would undo the other job's write in turn.
inline absl::Status LostToRival(const std::string& what_happened) {
  return Tagged(absl::AbortedError(what_happened + ". Is another job saving there?"), kRivalTag);
}

// Returns how many small calls to `store` are worth making at the same time.
inline int RequestsAtOnce(const Store& store) { return store.HoldsObjects() ? 32 : 1; }

}  // namespace shardkeep
