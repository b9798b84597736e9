// The layout of a shard file: data, pages of records, pages of checksums, root, trailer.
// docs/format.md is the specification.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/native/index.h"
#include "shardkeep/storage/output_file.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

inline constexpr int64_t kBlockSize = 64 << 10;
inline constexpr int64_t kLargestBlock = 256 << 10;
inline constexpr int64_t kPieceAlignment = 64;

// The records of one file.
struct FilePlan {
  ShardFile file;
  std::span<const Record> records;
};

// Sets the offsets of a rank's records, which are ordered by entry, and divides them into files.
// A file is larger than `max_size` only if it holds a single entry.
std::vector<FilePlan> PlanFiles(int rank, std::span<Record> records, int64_t max_size);

// The bytes that follow the data, given each block's checksum. Completes `plan.file`.
std::string EncodeFooter(uint64_t save_id, std::span<const uint64_t> checksums, FilePlan& plan);

// The file of a plan, which must outlive it. Its trailer is the footer.
std::unique_ptr<OutputFile> ShardOf(uint64_t save_id, FilePlan& plan);

// Reads the pages of a footer as they are needed. Thread-safe. Errors do not name the file.
class FooterReader {
 public:
  static absl::StatusOr<std::unique_ptr<FooterReader>> Open(ReadFile& file, uint64_t save_id,
                                                            const ShardFile& expected);

  int64_t block_size() const { return block_size_; }

  // The record of the piece whose box starts at `origin`, or null.
  absl::StatusOr<const Record*> Find(ReadFile& file, int entry, int part, const Dims& origin);
  absl::StatusOr<std::vector<Record>> AllRecords(ReadFile& file);
  absl::StatusOr<uint64_t> ChecksumOf(ReadFile& file, int64_t block);

 private:
  template <typename T>
  struct Page {
    Range bytes;
    uint64_t checksum = 0;
    // The entries, or blocks, that the page covers.
    Range covers;
    // Empty until the page is read.
    std::vector<T> items;
  };

  explicit FooterReader(const ShardFile& expected) : file_(expected) {}

  absl::Status ReadRoot(ReadFile& file, uint64_t save_id);
  absl::StatusOr<std::string> ReadBytes(ReadFile& file, Range bytes) const;
  absl::Status Load(ReadFile& file, Page<Record>& page) const;
  absl::Status Load(ReadFile& file, Page<uint64_t>& page) const;

  ShardFile file_;
  int64_t block_size_ = 0;
  // The end of the file: all of a small footer.
  std::string tail_;
  std::mutex mutex_;
  std::vector<Page<Record>> record_pages_;
  std::vector<Page<uint64_t>> checksum_pages_;
};

// Whether a shard file has been written to its end.
absl::StatusOr<bool> HasTrailer(ReadFile& file);

}  // namespace shardkeep
