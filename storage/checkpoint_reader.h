// An open checkpoint of any format: a catalog, and the bytes of files where its pieces lie.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "shardkeep/planner/catalog.h"
#include "shardkeep/storage/crc_ledger.h"
#include "shardkeep/storage/location.h"
#include "shardkeep/storage/record.h"
#include "shardkeep/storage/run.h"

namespace shardkeep {

// Bytes of one of a checkpoint's files.
struct Extent {
  int file = 0;
  int64_t offset = 0;
  int64_t size = 0;
};

// Thread-safe. Damage, which includes a missing file, is DataLoss, and the error names the file.
class CheckpointReader {
 public:
  struct File {
    std::string name;
    int64_t size = 0;
    // Pieces lie before this offset.
    int64_t data_size = 0;
    // The rank that the catalog gives as the writer of its pieces.
    int rank = 0;
    // It is in no store, but is worked out from the others as it is read. Only the last can be.
    bool derived = false;
    // As it was first opened, where a later save would have the same name.
    std::string version;
  };

  struct Summary {
    // "native", "safetensors", "hf", "torch" or "dcp".
    std::string format;
    Location folder;
    // Changes when the checkpoint is replaced. For formats with no id, a hash of headers and
    // samples.
    uint64_t id = 0;
    // For formats with no id: equal on ranks that have opened the very same files.
    uint64_t stamp = 0;
    // Those that each read checks, and those that need all of a storage: see crc_ledger.h.
    bool has_checksums = false;
    bool has_crcs = false;
    Catalog catalog;
    std::vector<File> files;
    std::optional<RunRecord> run;
    // Of the file or folder that was opened, which for a run folder is its newest checkpoint.
    std::string name;
    // The path of that checkpoint, if it was found through its run. Otherwise empty.
    std::string member;

    std::span<const File> stored_files() const {
      return std::span(files).first(files.size() -
                                    (!files.empty() && files.back().derived ? 1 : 0));
    }
  };

  virtual ~CheckpointReader() = default;

  const Summary& summary() const { return summary_; }
  // For whoever is opening the checkpoint.
  Summary& mutable_summary() { return summary_; }
  const Catalog& catalog() const { return summary_.catalog; }

  // Where a piece that the catalog lists is. The size is checked for pieces of tensor entries.
  virtual absl::StatusOr<Extent> Locate(int entry, int part, const Piece& piece) = 0;

  // Every record of a file, after checking that they are the ones that the catalog calls for.
  virtual absl::StatusOr<std::vector<Record>> Audit(int file) = 0;

  // The unit in which a file is read. Checksums cover blocks of this size.
  virtual absl::StatusOr<int64_t> BlockSize(int file) = 0;

  // The bytes of the first block whose checksum is wrong, if any. `data` was read from `offset`,
  // and is whole blocks, of which the last in the file may be short.
  virtual absl::StatusOr<std::optional<Range>> FindDamage(int file, int64_t offset,
                                                          std::span<const std::byte> data) = 0;

  // The open file, of the size that the index records. Only so many are kept open.
  absl::StatusOr<std::shared_ptr<ReadFile>> Handle(int file);

  // Aborted if a file that is open has been written again in place.
  absl::Status CheckUnchanged();
  CrcLedger& crcs() { return crcs_; }

  std::string PathOf(int file) const {
    return (summary_.folder / summary_.files[file].name).path();
  }

  // Names the file in a DataLoss error. Other errors stay as they are.
  absl::Status Blame(int file, const absl::Status& status) const;
  // Also names it in an error about its kind, as opposed to one of the store's.
  absl::Status BlameAny(int file, const absl::Status& status) const;

 protected:
  explicit CheckpointReader(Summary summary) : summary_(std::move(summary)) {}

  virtual absl::StatusOr<std::shared_ptr<ReadFile>> OpenDerived() {
    return absl::InternalError("this format has no derived file");
  }

  // For a file that the checkpoint must have.
  static absl::StatusOr<std::unique_ptr<ReadFile>> OpenListed(const Location& file);
  // Makes `handle` the file's, unless it has one, and returns the one that it has.
  std::shared_ptr<ReadFile> Keep(int file, std::shared_ptr<ReadFile> handle);

 private:
  Summary summary_;
  CrcLedger crcs_;
  std::mutex handles_mutex_;
  absl::flat_hash_map<int, std::shared_ptr<ReadFile>> handles_;
  std::deque<int> opened_;
};

// The error for a file or a checkpoint that another has taken the place of.
absl::Status Replaced(const std::string& path);

// NotFound if the file is what Git LFS leaves in place of one that was not fetched.
absl::Status RefuseLfsPointer(ReadFile& file, const std::string& path);

}  // namespace shardkeep
