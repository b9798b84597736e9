// The rounds by which the ranks carry out the commit protocol of storage/native/commit.h. Saves
// (through PlannedSave) and dcp/export/exporter.cc call Begin, WriterOf and Finish, in that order.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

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

  const Location& folder() const { return folder_; }
  uint64_t save_id() const { return save_id_; }
  // Known from the `write` of Finish on.
  const Donors& donors() const { return donors_; }
  Location PathOf(const ShardFile& row) const { return folder_ / ShardName(save_id_, row); }

  // Returns the writer of this rank's files: the first overload for native shard files, and the
  // second for the files of another format. A later call replaces the files of an earlier one,
  // which must not have been begun. `shards` and `source` must outlive the writing.
  FileWriter& WriterOf(std::span<FilePlan> shards, const RecordSource& source);
  FileWriter& WriterOf(OutputFiles files, const RecordSource& source);

  // For use within the `write` of Finish. AddReused records that this rank has put a file of an
  // earlier checkpoint at PathOf(row). Warn adds a warning to every rank's report.
  void AddReused(const ShardFile& row) { reused_.push_back(row); }
  void Warn(std::string warning) { own_warnings_.push_back(std::move(warning)); }
  // Returns this rank's rows of the index. Call when the files are written.
  std::vector<ShardFile> Rows() const;

  // Collective, and the last act of the operation. Opens the destination, calls `write`, which must
  // do all of the last writer's tasks, and commits `index`, after adding the save id and any shard
  // files to it. Adds the path, the bytes and any warnings to `report`. A failure before the commit
  // removes the files.
  absl::Status Finish(Index index, Operation::Step write, SaveReport& report);

 private:
  CommitRounds(Operation& operation, Destination& destination, uint64_t save_id)
      : operation_(operation),
        destination_(destination),
        folder_(destination.Folder(save_id)),
        save_id_(save_id) {}

  // Returns the files that this rank has written or taken over so far.
  std::vector<WrittenFile> OwnFiles() const;
  int64_t ReusedBytes() const;
  // Collective. Opens the destination on rank 0, and returns Destination::Predecessor on every
  // rank.
  absl::StatusOr<std::string> Open();
  // Collective. Sends the list of this rank's files to rank 0, which adds the shard files to
  // `index` and checks that it can see every file.
  absl::Status ListFiles(Index& index);
  // Collective. Commits on rank 0, and adds the job's bytes and warnings to every rank's `report`.
  absl::Status Commit(Index& index, SaveReport& report);

  Operation& operation_;
  Destination& destination_;
  Location folder_;
  uint64_t save_id_;
  Donors donors_;
  // The last is the one that writes. An earlier one may hold the staged bytes.
  std::vector<std::unique_ptr<FileWriter>> writers_;
  std::span<FilePlan> shards_;
  std::vector<ShardFile> reused_;
  Warnings own_warnings_;
  // Set on rank 0 only: the size of all ranks' files and of the reused ones, whether
  // Destination::Open has been called, and the destination's warnings.
  int64_t job_bytes_ = 0;
  int64_t job_bytes_reused_ = 0;
  bool opened_ = false;
  Warnings warnings_;
};

}  // namespace shardkeep
