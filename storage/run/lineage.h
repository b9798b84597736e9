// One job's place in a run: what it resumed from, what it has saved, and so what it may remove.
//
// A Checkpointer has one Lineage, of which only rank 0's matters. Its resume and the Destination of
// each save (InRun) update it. A resume and the first save list the run folder. Later saves and
// their pruning work from memory, so their cost does not grow with the folder.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "shardkeep/storage/run/donors.h"
#include "shardkeep/storage/run/run_folder.h"
#include "shardkeep/storage/run/run_survey.h"

namespace shardkeep {

// Only one resume, or one save into the run folder, may use a Lineage at a time. Prune and a save
// into the local tier may run beside that save.
class Lineage {
 public:
  // `run` must outlive the Lineage. `start_over` lets the job begin afresh beside earlier
  // checkpoints.
  Lineage(RunFolder& run, bool start_over) : run_(run), start_over_(start_over) {}

  RunFolder& run() const { return run_; }

  // Records that the job has resumed from `parent`, which may be in another run or be foreign.
  // `own` is the survey of the job's own run folder. With `rolls_back`, the job gives up the
  // checkpoints in `own` that were trained on from `parent`.
  void Resumed(const RunSurvey& own, const CheckpointInfo& parent, bool rolls_back);
  // Records that a resume begins. Checkpoints that this process loaded or saved earlier no longer
  // count as the job's parent, even if the resume finds nothing.
  void BeginResume();

  // Sets the checkpoints of the local tier that Admit takes into account.
  void SetLocal(std::vector<CheckpointInfo> local) { local_ = std::move(local); }

  // Checks that the job may save `step`. Returns AlreadyExists for a first save below the step that
  // the run has reached, unless the job has resumed or `start_over` is set: the save would hide the
  // run's progress.
  absl::Status Admit(int64_t step);
  // Clears the job's failed saves away. Before the job's first save, also clears the unfinished
  // saves of other jobs. That happens only once, so that an old job which is still alive does not
  // keep failing its successor. The tombstones of the other jobs stay, so that a file which a slow
  // rank finishes later is known to be litter.
  absl::Status ClearRemains();
  // Removes the tombstones that ClearRemains left. Call once a committed record lists those saves
  // as cleared. A tombstone that cannot be removed is left to the next save.
  void RemoveTombstones();
  // Returns the donors for a save that Admit has admitted. So that one bad block cannot take both
  // of the two newest checkpoints, the save avoids the newest one that `retention` will keep beside
  // it. The save also avoids checkpoints that are known to be damaged.
  Donors DonorsFor(const Label& label, const Retention& retention);
  // Returns the run record for the checkpoint that is about to commit, and uses up its sequence
  // number.
  RunRecord NextRecord(const Label& label);
  // Returns the record of a local checkpoint as its copy in the run folder is to have it.
  RunRecord ForPromotion(RunRecord record);
  // Records that the job has committed the checkpoint `info` in the run folder. Returns whether
  // that is now the run's newest, which a late copy from the local tier is not.
  bool Committed(CheckpointInfo info);
  void CommittedLocally(const RunRecord& record);
  // Returns whether the job has left the history that the run folder ends with, as by a rollback,
  // and has committed nothing there since.
  bool HasDiverged() const { return has_diverged_; }
  // Returns whether `keep_best` would keep a checkpoint of `label`, beside those in the run folder
  // and those that are `coming` to it.
  bool IsAmongBest(const Label& label, const Retention& retention,
                   const std::vector<RunRecord>& coming = {});
  // Records that the save in the folder `name` has failed, so that ClearRemains clears it. If the
  // save turns out to have committed after all, records that too.
  void Failed(const std::string& name);
  // Records that the checkpoint `name` has been pinned or unpinned.
  void NotePin(const std::string& name, bool pinned);

  // Returns whether the run holds a committed checkpoint, of `step` or a later one, that the job
  // neither continues nor has given up.
  bool HasUnrelatedFrom(int64_t step) const { return step <= unrelated_step_; }

  // Removes the checkpoints that the job's last one replaces and `retention` does not keep. Appends
  // them to `gone`, even if it then returns an error.
  absl::Status Prune(const Retention& retention, std::vector<CheckpointInfo>& gone);

 private:
  // Chooses a job id, and sets next_ and history_ for a job that goes on from `parent`, or from
  // scratch if that is null.
  void Begin(const RunSurvey& own, const CheckpointInfo* parent, bool rolls_back);
  absl::StatusOr<RunFolder::Removal> PlanRemoval(const Retention& retention);

  RunFolder& run_;
  const bool start_over_;
  // The `since` for LastHeld: checkpoints that were noted earlier cannot be the job's parent.
  int64_t held_since_ = 0;
  // Whether the job has resumed from a run, or committed.
  std::atomic<bool> has_place_ = false;
  std::atomic<bool> has_diverged_ = false;
  std::vector<CheckpointInfo> local_;
  // Whether ClearRemains has listed the unfinished saves of other jobs.
  bool has_cleared_ = false;
  // The highest step for which HasUnrelatedFrom is true, or -1.
  int64_t unrelated_step_ = -1;
  // The record of the next checkpoint, except for its label and time.
  RunRecord next_;
  // The folders that the next ClearRemains is to clear.
  std::vector<std::string> failed_;
  // The folders of other jobs' saves, in which only a tombstone is left for RemoveTombstones.
  std::vector<std::string> tombstones_;
  // The checkpoints of the run that were known to be damaged when the job began, oldest first.
  std::vector<std::string> damaged_;
  // The checkpoints whose removal has begun and failed. Only Prune uses the list.
  std::vector<CheckpointInfo> half_removed_;

  // Guards last_ and history_, which Prune shares with a save, and next_, which two saves may
  // share.
  std::mutex mutex_;
  // The record of the job's last committed checkpoint.
  RunRecord last_;
  // The highest sequence number in the run folder.
  int64_t highest_ = 0;
  // The run's checkpoints that the job continues or has given up, ordered by sequence number.
  std::vector<CheckpointInfo> history_;
};

}  // namespace shardkeep
