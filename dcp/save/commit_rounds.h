// The rounds by which the ranks carry out the commit protocol of storage/native/commit.h. Saves
// (through PlannedSave) and dcp/export/exporter.cc call Begin, WriterOf and Finish, in that order.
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
  // Collective. Has rank 0 check the destination and draw the id of the save. Changes nothing in
  // the store. `operation` and `destination` must outlive the result.
  static absl::StatusOr<CommitRounds> Begin(Operation& operation, Destination& destination);

  // Returns the writer of this rank's files. Call exactly one of the two overloads, once: the first
  // for native shard files, and the second for the files of another format. `shards` must outlive
  // this object, and `source` the writer.
  FileWriter WriterOf(std::span<FilePlan> shards, const RecordSource& source);
  FileWriter WriterOf(OutputFiles files, const RecordSource& source) const {
    return {folder_, std::move(files), source, operation_.workers()};
  }

  // Collective, and the last act of the operation. Opens the destination, calls `write`, which must
  // do all of the writer's tasks, and commits `index`, after adding the save id and any shard files
  // to it. Adds the path, the bytes and any warnings to `report`. A failure before the commit
  // removes the files.
  absl::Status Finish(Index index, FileWriter& writer, Operation::Step write, SaveReport& report);

 private:
  CommitRounds(Operation& operation, Destination& destination, uint64_t save_id)
      : operation_(operation),
        destination_(destination),
        folder_(destination.Folder(save_id)),
        save_id_(save_id) {}

  // Collective. Opens the destination on rank 0, and returns Destination::Predecessor on every
  // rank.
  absl::StatusOr<std::string> Open();
  // Collective. Sends the list of this rank's files to rank 0, which adds the shard files to
  // `index` and checks that it can see every file.
  absl::Status ListFiles(const std::vector<WrittenFile>& own, Index& index);
  // Collective. Commits on rank 0, and adds the job's bytes and warnings to every rank's `report`.
  absl::Status Commit(Index& index, SaveReport& report);

  Operation& operation_;
  Destination& destination_;
  Location folder_;
  uint64_t save_id_;
  std::span<FilePlan> shards_;
  // Set on rank 0 only: the size of all ranks' files, whether Destination::Open has been called,
  // and the destination's warnings.
  int64_t job_bytes_ = 0;
  bool opened_ = false;
  Warnings warnings_;
};

}  // namespace shardkeep
