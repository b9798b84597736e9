// What one rank remembers of a Checkpointer's earlier saves, so that an incremental save need
// neither hash what keeps changing nor read an index. Only speed depends on it: whether a file is
// reused is decided by the hashes in that file. Increment uses it, one save at a time.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "shardkeep/dcp/state/captured_state.h"
#include "shardkeep/storage/native/index.h"
#include "shardkeep/storage/run/donors.h"

namespace shardkeep {

// The fewest bytes that are worth a file of their own, and the size of the smallest plain value
// that checkpoints share.
inline constexpr int64_t kLeastShared = 64 << 10;

class SaveHistory {
 public:
  // What is known of a record that may not have changed.
  struct Finding {
    WideHash hash;
    // Whether the record is likely to stay as it is.
    bool is_settled = false;
  };
  // Returns a Finding for each record of `output`, or nullopt if a sample shows that the record has
  // changed since the last call. At the first call, all tensors count as settled. `source` gives
  // the records' bytes.
  absl::StatusOr<std::vector<std::optional<Finding>>> Examine(const CapturedState::Output& output,
                                                              const RecordSource& source,
                                                              Workers& workers);

  // Returns whether Examine has nothing to compare with.
  bool is_blank() const { return samples_.empty(); }

  // One rank's files in one checkpoint.
  struct Files {
    uint64_t save_id = 0;
    std::vector<ShardFile> rows;
  };
  // Returns the files of `rank` in the checkpoint `folder`, from memory or else from its index.
  absl::StatusOr<Files> FilesOf(const Location& folder, int rank);
  // Remembers this rank's `files` of the new checkpoint `name`, and forgets those of the
  // checkpoints that were not among its `donors`.
  void Committed(const std::string& name, Files files, const Donors& donors);

 private:
  // Of the records of the last save: the hashes of their samples, and the low halves of those
  // hashes of whole records that were computed. Nothing ties them to keys, which may come and go.
  absl::flat_hash_set<uint64_t> samples_;
  absl::flat_hash_set<uint64_t> hashes_;
  std::map<std::string, Files> files_;
};

}  // namespace shardkeep
