// Writes and reads the layout of a shard file: the data, and then a footer made of pages of
// records, pages of checksums, a root that lists the pages, and a trailer. docs/format.md is the
// specification. dcp/save/ and dcp/export/ plan files with PlanFiles, and the reader that
// OpenNative returns uses FooterReader.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/native/index.h"
#include "shardkeep/storage/output_file.h"
#include "shardkeep/storage/store.h"

namespace shardkeep {

// The bytes of data that one checksum covers, in the files that Shardkeep writes.
inline constexpr int64_t kBlockSize = 64 << 10;
// The largest block size that a reader accepts.
inline constexpr int64_t kLargestBlock = 256 << 10;
// Each piece starts at a multiple of this many bytes.
inline constexpr int64_t kPieceAlignment = 64;

// One shard file that is to be written: its row of the index, and its records.
struct FilePlan {
  ShardFile file;
  std::span<const Record> records;
  // Set if later checkpoints may share the file: the checksum of the save's serialized catalog. The
  // records must then have their hashes.
  std::optional<uint64_t> catalog_checksum;
};

// Divides a rank's records, which are ordered by entry, into files, and sets their offsets. The
// plans point into `records`. A file's data is larger than `max_size` only if it holds a single
// entry.
std::vector<FilePlan> PlanFiles(int rank, std::span<Record> records, int64_t max_size);

// Returns the footer that follows the data, given each block's checksum. Sets the size and the
// footer checksum in `plan.file`.
std::string EncodeFooter(uint64_t save_id, std::span<const uint64_t> checksums, FilePlan& plan);

// Returns the OutputFile for `plan`, which must outlive the result. Its Trailer is the whole
// footer.
std::unique_ptr<OutputFile> ShardOf(uint64_t save_id, FilePlan& plan);

// Reads the pages of one file's footer as they are needed. Every call must be given that same file.
// Thread-safe. Errors about damage do not name the file, so the caller adds the path.
class FooterReader {
 public:
  // Reads the root of the footer. Returns DataLoss unless it is the one that the index records in
  // `expected`.
  static absl::StatusOr<std::unique_ptr<FooterReader>> Open(ReadFile& file, uint64_t save_id,
                                                            const ShardFile& expected);

  int64_t block_size() const { return block_size_; }
  // Returns FilePlan::catalog_checksum, or 0.
  uint64_t catalog_checksum() const { return catalog_checksum_; }

  // Returns the record of the piece whose box starts at `origin`, or null if the file has none. The
  // FooterReader owns the record.
  absl::StatusOr<const Record*> Find(ReadFile& file, int entry, int part, const Dims& origin);
  absl::StatusOr<std::vector<Record>> AllRecords(ReadFile& file);
  // Returns the stored checksum of block number `block` of the data.
  absl::StatusOr<uint64_t> ChecksumOf(ReadFile& file, int64_t block);
  // Does what CheckpointReader::FindDamage does.
  absl::StatusOr<std::optional<Range>> FindDamage(ReadFile& file, int64_t offset,
                                                  std::span<const std::byte> data);

 private:
  template <typename T>
  struct Page {
    Range bytes;
    uint64_t checksum = 0;
    // The entries, or blocks, that the page covers.
    Range covers;
    // The page's records or checksums. Empty until the page is read.
    std::vector<T> items;
  };

  explicit FooterReader(const ShardFile& expected) : file_(expected) {}

  absl::Status ReadRoot(ReadFile& file, uint64_t save_id);
  absl::StatusOr<std::string> ReadBytes(ReadFile& file, Range bytes) const;
  absl::Status Load(ReadFile& file, Page<Record>& page) const;
  absl::Status Load(ReadFile& file, Page<uint64_t>& page) const;

  ShardFile file_;
  int64_t block_size_ = 0;
  uint64_t catalog_checksum_ = 0;
  // The last bytes of the file, which Open reads in one request. They hold all of a small footer.
  std::string tail_;
  std::mutex mutex_;
  std::vector<Page<Record>> record_pages_;
  std::vector<Page<uint64_t>> checksum_pages_;
};

// Returns whether a shard file has been written to its end, judging by its last 8 bytes.
absl::StatusOr<bool> HasTrailer(ReadFile& file);

}  // namespace shardkeep
