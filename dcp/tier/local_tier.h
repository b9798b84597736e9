// A Checkpointer's local tier: which of its saves also go to the run folder, what a resume can take
// from the nodes, and what becomes of their files at the end. docs/local-tier.md has the rules. The
// Checkpointer owns the LocalTier, and lends it to each resume.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/dcp/checkpointer.h"
#include "shardkeep/dcp/save/save.h"
#include "shardkeep/dcp/tier/local_save.h"

namespace shardkeep {

// For one thread at a time. Functions are collective unless they say otherwise.
class LocalTier {
 public:
  // What the tier needs of its Checkpointer. The functions run on the Promoter's thread.
  struct Owner {
    const CheckpointerOptions& options;
    RunOptions run;
    Lineage& lineage;
    // A digest of the rules by which `on_promoted` exports.
    uint64_t export_rules = 0;
    // Returns the call that saves the checkpoint of `record` into the run folder.
    std::function<SaveCall(const RunRecord& record, bool pinned)> make_call;
    // Waits until the run folder is no longer being pruned.
    std::function<void()> await_pruning;
    // Collective, on `comm`. Called after such a save has committed.
    std::function<absl::Status(const Label&, bool exported, const SaveReport&,
                               const std::shared_ptr<Communicator>& comm)>
        on_promoted;
  };

  // Returns InvalidArgument if the options of the tier are wrong. Not collective.
  static absl::Status Validate(const CheckpointerOptions& options);
  // `local` is this rank's option of that name. Changes nothing in the run folder.
  static absl::StatusOr<std::unique_ptr<LocalTier>> Open(Operation& operation,
                                                         const Location& local, Owner owner);

  const TierFolder& folder() const { return storage_.folder; }
  // Returns a line for the log, about the nodes and their mirrors. Not collective.
  std::string Describe() const;

  // Returns on rank 0 the checkpoints that some node has the index of.
  absl::StatusOr<std::vector<CheckpointInfo>> Survey(Operation& operation);
  // Returns the checkpoint `name` as the source of a load. FindHolders explains `check`.
  absl::StatusOr<SpreadCheckpoint> Find(Operation& operation, const std::string& name,
                                        bool check) const;
  // Not collective. Returns whether a checkpoint that an earlier job has left on the nodes is one
  // that must reach the run folder, such as a pinned one, and has not.
  bool IsOwed(const RunSurvey& survey, const CheckpointInfo& local) const;
  struct Resumption {
    int64_t step = 0;
    // The local checkpoint that was loaded, or an empty name.
    std::string loaded;
    // The local checkpoints that are to go to the run folder, oldest first.
    std::vector<std::string> unpromoted;
    // Whether the nodes hold nothing that is newer, so that Close may clear them.
    bool takes_over = false;
    bool is_by_step = false;
  };
  // Records a resume, and starts to promote what the run folder lacks. Returns warnings.
  absl::StatusOr<std::vector<std::string>> Resumed(const Resumption& resumption);

  // Returns the target for the next save. Not collective.
  std::unique_ptr<LocalTarget> TargetFor(const Label& label, bool pinned, bool exported);
  // Call after each save that has committed, here or in the run folder, with the save's
  // communicator. With `is_urgent`, waits until the save is in the run folder. Returns the failure
  // of a promotion that rank 0 has not been told of.
  absl::Status Saved(const std::shared_ptr<Communicator>& comm, const Label& label, bool is_urgent);

  // Not collective. Waits for the promotions under way, and fails only if interrupted.
  absl::Status Await() { return promoter_->Await(); }
  // Not collective. Returns the failure of a promotion that this rank has not been told of.
  absl::Status TakeFailure() { return promoter_->TakeUntold(); }
  // If the job's last checkpoint is of `step`, and only in the tier, promotes it and waits for
  // that.
  absl::Status Secure(int64_t step);
  // Promotes the job's last checkpoint, and then removes the tier's files. If not `in_order`, other
  // ranks may never make the call: it then waits for them only briefly, and leaves the files. After
  // a failure, another call tries again.
  absl::Status Close(bool in_order);

 private:
  // What a Survey has found. Only rank 0's has anything in it.
  struct Surveyed {
    TierMark mark;
    std::vector<CheckpointInfo> checkpoints;
  };

  LocalTier(TierFolder folder, Owner owner)
      : owner_(std::move(owner)),
        storage_(std::move(folder), owner_.options.mirrors, owner_.export_rules) {}

  // Returns whether one of the checkpoints `left_behind_` is to be exported by other rules than
  // this job's.
  absl::StatusOr<bool> NeedsOtherRules(Operation& operation) const;
  // Starts to promote the checkpoints that are `left_behind_`, unless another job has done so since
  // the Survey. Returns warnings of lost ones.
  absl::StatusOr<std::vector<std::string>> Adopt(const std::shared_ptr<Communicator>& comm,
                                                 const std::string& loaded,
                                                 const std::shared_ptr<FolderLock>& claim);
  // Does so after a save, for which the job has the nodes anyway, and logs the warnings.
  absl::Status AdoptLate(const std::shared_ptr<Communicator>& comm);
  // Not collective. Withdraws the checkpoints that are not needed, and keeps spare files for the
  // next save if the tier `has_room`.
  void Tidy(bool has_room);
  // Returns whether the run folder may lack `last_`. The Promoter must be idle.
  bool IsLastUnpromoted() const;
  absl::Status PromoteLast(std::optional<std::chrono::milliseconds> patience);
  absl::Status Perform(const Promoter::Job& job);
  // Returns whether `durable_every` asks for `step` to reach the run folder.
  bool IsDue(int64_t step) const;
  // Returns whether another job has saved to the tier since `before`.
  absl::StatusOr<bool> HasAnotherSaved(Operation& operation, const Surveyed& before) const;
  absl::Status RemoveEverything(Operation& operation, const Surveyed& owned);

  const Owner owner_;
  NodeStorage storage_;
  // What the save under way has committed.
  LocalOutcome outcome_;
  // The checkpoint that the job has last saved or resumed from, if that was in the tier.
  std::shared_ptr<const LocalCheckpoint> last_;
  // The last mirrored checkpoint, while later ones have neither mirrors nor a copy in the run
  // folder.
  std::shared_ptr<const LocalCheckpoint> fallback_;
  // The last Survey.
  std::shared_ptr<const Surveyed> surveyed_;
  // The names of the checkpoints that Adopt is to promote.
  std::vector<std::string> left_behind_;
  // The last step that was resumed from, or sent to the run folder.
  int64_t durable_step_ = 0;
  // The Survey as of which the tier's files and its mark are this job's to remove, or null.
  std::shared_ptr<const Surveyed> owned_;
  // The highest sequence number that has been promoted. Only the Promoter's thread uses it, unless
  // the Promoter is idle.
  int64_t promoted_ = 0;
  std::shared_ptr<Communicator> comm_;
  // Last, because its thread uses the other members.
  std::unique_ptr<Promoter> promoter_;
};

}  // namespace shardkeep
