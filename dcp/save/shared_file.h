// One file of an earlier checkpoint, which an incremental save considers taking over. Increment
// opens it, judges its records, and adopts it.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/workers.h"
#include "shardkeep/storage/native/footer.h"

namespace shardkeep {

// Reads `bytes` of a shard file's data from its store, and returns DataLoss if a checksum is wrong.
// The range must start at a multiple of kLargestBlock.
absl::Status CheckData(ReadFile& file, FooterReader& footer, Range bytes, Workers& workers);

class SharedFile {
 public:
  // Reads the footer of the file `row` of the save `save_id` in `folder`. Returns NotFound if the
  // file is gone, and DataLoss if it is damaged. Errors about damage do not name the file.
  static absl::StatusOr<SharedFile> Open(const Location& folder, uint64_t save_id,
                                         const ShardFile& row);

  const std::vector<Record>& records() const { return records_; }
  uint64_t catalog_checksum() const { return footer_->catalog_checksum(); }

  // Gives the file the further path `to`, and checks the next stretch of its data there. Returns
  // the new ShardFile::checked. After an error, nothing is left at `to` if it can be removed.
  absl::StatusOr<int64_t> Adopt(const Location& to, Workers& workers);

 private:
  SharedFile(Location path, const ShardFile& row) : path_(std::move(path)), row_(row) {}

  // Returns whether the file has been written to since its checkpoint was committed.
  absl::StatusOr<bool> WasTouched() const;
  absl::StatusOr<int64_t> CheckSome(const Location& copy, Workers& workers);

  Location path_;
  ShardFile row_;
  std::unique_ptr<FooterReader> footer_;
  std::vector<Record> records_;
};

}  // namespace shardkeep
