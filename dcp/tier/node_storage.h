// What one rank keeps of the local tier from one save to the next: its node's folder, its files,
// and the way to its mirrors. LocalTier owns the NodeStorage, and lends it to each LocalSave.
#pragma once

#include <memory>
#include <set>
#include <string>

#include "shardkeep/dcp/tier/folder_lock.h"
#include "shardkeep/dcp/tier/local_checkpoint.h"

namespace shardkeep {

// For one thread at a time.
class NodeStorage {
 public:
  NodeStorage(TierFolder tier_folder, int mirrors, uint64_t export_rules)
      : folder(std::move(tier_folder)), wanted_mirrors_(mirrors), export_rules_(export_rules) {}

  // Collective. Finds the nodes, and connects them for mirrors if there are several. `comm` is the
  // communicator of `operation`. `background` says whether saves run on a thread of their own.
  absl::Status Open(Operation& operation, Communicator& comm, bool background);
  // Collective, before each save. Returns why the save cannot go to the tier, or an empty text. The
  // first call clears away what earlier jobs have left, except for the inherited checkpoints.
  absl::StatusOr<std::string> Prepare(Operation& operation);

  const Nodes& nodes() const { return nodes_; }
  int mirrors() const { return std::min(wanted_mirrors_, nodes_.count() - 1); }
  Transport& transport() const { return **transport_; }
  // Returns the job's mark, for the `record` of one of its checkpoints.
  TierMark MarkOf(const RunRecord& record) const {
    return {record, folder.local().path(), export_rules_};
  }

  // Leaves all files to the next Prepare, as if another job had written them. The checkpoints
  // `names` are *inherited*: they stay until Tidy finds them unneeded.
  void Inherit(std::set<std::string> names);
  // Makes the node's folder for a save, and holds its lock until Inherit.
  absl::Status MakeFolder();
  // For a node's leader: commits the node's files of a checkpoint.
  absl::Status Publish(const std::string& name, const Index& index, bool pinned, bool exported);
  // Collective, after Inherit. Locks the nodes' folders, unless a job that is still alive is using
  // one of them. Then the result is null on every rank.
  absl::StatusOr<std::shared_ptr<FolderLock>> Claim(Operation& operation) const;
  // Withdraws from the node every checkpoint but the `needed` ones.
  void Tidy(const std::set<std::string>& needed);

  const TierFolder folder;
  LocalFiles files;
  // The last catalog that rank 0 has sent, which only leaders keep, and its checksum.
  std::shared_ptr<const std::string> catalog;
  std::optional<uint64_t> catalog_checksum;
  // The job id in the run folder's TierMark, if this job has written it.
  uint64_t marked_job = 0;

 private:
  const int wanted_mirrors_;
  const uint64_t export_rules_;
  Nodes nodes_;
  absl::StatusOr<Transport*> transport_ = nullptr;
  bool has_cleared_ = false;
  bool is_leader_ = false;
  std::set<std::string> inherited_;
  std::set<std::string> published_;
  // Only a leader has it.
  std::unique_ptr<FolderLock> lock_;
};

}  // namespace shardkeep
