// The ranks' side of the commit protocol in storage/native/commit.h, shared by all that write
// checkpoints.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/pipeline/writer.h"
#include "shardkeep/storage/destinations/destination.h"
#include "shardkeep/storage/native/footer.h"

namespace shardkeep {

class CommitRounds {
 public:
  // Collective. Checks the destination, which must outlive the result, and names the save.
  static absl::StatusOr<CommitRounds> Begin(Operation& operation, Destination& destination);

  // One of these is called, once. `shards` must outlive the publication.
  FileWriter WriterOf(std::span<FilePlan> shards, const RecordSource& source);
  FileWriter WriterOf(OutputFiles files, const RecordSource& source) const {
    return {folder_, std::move(files), source, operation_.workers()};
  }

  // Collective, and the end of the operation. Calls `write`, which must do all of the writer's
  // tasks, and commits `index`, to which it adds the id and any shards. Adds the path, the bytes
  // and any warnings to `report`. A failure before the commit removes the files.
  absl::Status Finish(Index index, FileWriter& writer, Operation::Step write, SaveReport& report);

 private:
  CommitRounds(Operation& operation, Destination& destination, uint64_t save_id)
      : operation_(operation),
        destination_(destination),
        folder_(destination.Folder(save_id)),
        save_id_(save_id) {}

  // Returns the destination's predecessor.
  absl::StatusOr<std::string> Open();
  absl::Status ListFiles(const std::vector<WrittenFile>& own, Index& index);
  absl::Status Commit(Index& index, SaveReport& report);

  Operation& operation_;
  Destination& destination_;
  Location folder_;
  uint64_t save_id_;
  std::span<FilePlan> shards_;
  // On rank 0.
  int64_t job_bytes_ = 0;
  bool opened_ = false;
  Warnings warnings_;
};

}  // namespace shardkeep
