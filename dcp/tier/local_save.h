// One save into the local tier. LocalTier makes a LocalSave for each save of its Checkpointer, and
// PlannedSave drives it. If the job dies during a step, a resume finds what is on the right.
//
//   1. Each rank reserves room for its files, and writes them.         the checkpoint before
//   2. Rank 0 makes the index from the ranks' rows, and sends it out.  the checkpoint before
//   3. Each rank sends its files to its mirrors.                       the checkpoint before
//   4. In a job's first save, rank 0 writes the run folder's TierMark. the checkpoint before
//   5. Each node's leader publishes the index.                         either checkpoint
//
// The files of the checkpoint before are filled again only in the save after this one.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "shardkeep/dcp/save/local_target.h"
#include "shardkeep/dcp/tier/mirror.h"
#include "shardkeep/dcp/tier/node_storage.h"
#include "shardkeep/dcp/tier/promoter.h"
#include "shardkeep/storage/run/lineage.h"

namespace shardkeep {

// What a LocalSave has committed.
struct LocalOutcome {
  // Null if the save has not committed in the tier.
  std::shared_ptr<const LocalCheckpoint> checkpoint;
  // Whether a node has failed to take its mirrors or the index, so that losing one node could lose
  // the checkpoint.
  bool is_exposed = false;
};

class LocalSave final : public LocalTarget {
 public:
  // The references must outlive the save.
  LocalSave(NodeStorage& storage, Lineage& lineage, Promoter& promoter, LocalOutcome& outcome,
            Label label, bool pinned, bool exported)
      : storage_(storage),
        lineage_(lineage),
        promoter_(promoter),
        outcome_(outcome),
        label_(std::move(label)),
        checkpoint_{.folder = storage.folder.path(),
                    .pinned = pinned,
                    .exported = exported,
                    .is_own = true} {}

  absl::StatusOr<std::string> Begin(Operation& operation, uint64_t save_id,
                                    std::span<const FilePlan> files,
                                    const CapturedState::Output& output) override;
  FileWriter& writer() override { return *writer_; }
  absl::StatusOr<std::string> Finish(Operation& operation, const std::string& catalog,
                                     uint64_t catalog_checksum, Operation::Step write,
                                     SaveReport& report) override;
  absl::Status GiveWay(Operation& operation) override;

 private:
  // Collective. Runs `step` as Operation::Work does, and returns the ranks' FirstProblem.
  static absl::StatusOr<std::string> Try(Operation& operation, Operation::Step step);

  // Adds the file of `row` to `files`.
  absl::Status Reserve(const ShardFile& row, const FileNeed& need,
                       std::vector<MirroredFile>& files);
  // These three are collective, and are steps 2, 3 and 5.
  absl::Status MakeIndex(Operation& operation, const std::string& catalog);
  absl::StatusOr<std::string> MakeMirrors(Operation& operation);
  absl::StatusOr<std::string> Publish(Operation& operation);
  // Adds finished files to the checkpoint. They are those of the rank `writer`.
  void Keep(int writer, const std::vector<MirroredFile>& files);
  std::span<const ShardFile> RowsOf(int writer) const;

  NodeStorage& storage_;
  Lineage& lineage_;
  Promoter& promoter_;
  LocalOutcome& outcome_;
  Label label_;
  LocalCheckpoint checkpoint_;
  std::vector<FilePlan> plans_;
  std::vector<MirroredFile> own_;
  std::unique_ptr<FileWriter> writer_;
};

}  // namespace shardkeep
