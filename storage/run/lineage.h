// One job's place in a run: what it went on from, what it has saved, and so what it may remove.
//
// A Checkpointer has one, which matters on rank 0. The run folder is listed by a resume and by the
// first save. Later saves and their pruning work from memory, so their cost does not grow with it.
#pragma once

#include <cstdint>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "shardkeep/storage/run/run_folder.h"
#include "shardkeep/storage/run/run_survey.h"

namespace shardkeep {

// One resume or save uses it at a time. Prune may run beside a save.
class Lineage {
 public:
  Lineage(RunFolder& run, bool start_over) : run_(run), start_over_(start_over) {}

  RunFolder& run() const { return run_; }

  // The job has resumed from `parent`, which may be in another run or another tool's. With
  // `rolls_back`, it gives up the checkpoints in `own` that were trained on from that one.
  void Resumed(const RunSurvey& own, const CheckpointInfo& parent, bool rolls_back);
  // A resume begins. Unless it ends in Resumed, what this process held before it says nothing.
  void BeginResume();

  // Refuses a first save that would bury a run which the job has not resumed.
  absl::Status Admit(int64_t step);
  // Clears the job's failed saves away. Before its first save it also clears those of other jobs,
  // and only then, so that an old job which is still alive does not keep failing its successor.
  // Their tombstones stay, so that a file which a slow rank finishes later is known to be litter.
  absl::Status ClearRemains();
  // Removes those tombstones, once a committed record lists the saves as cleared. A tombstone that
  // cannot be removed is left to the next save.
  void RemoveTombstones();
  RunRecord NextRecord(const Label& label);
  void Committed(CheckpointInfo info);
  void Failed(const std::string& name);
  void NotePin(const std::string& name, bool pinned);

  // Whether the run holds a checkpoint, of this step or a later one, that the job does not replace.
  bool HasStranger(int64_t step) const { return step <= stranger_step_; }

  // Removes what the job's last checkpoint replaces and `retention` does not keep.
  absl::Status Prune(const Retention& retention, std::vector<CheckpointInfo>& gone);

 private:
  void Begin(const RunSurvey& own, const CheckpointInfo* parent, bool rolls_back);
  absl::StatusOr<RunFolder::Removal> PlanRemoval(const Retention& retention);

  RunFolder& run_;
  const bool start_over_;
  // As for LastHeld.
  int64_t held_since_ = 0;
  // Whether it has resumed from a run, or committed.
  bool has_place_ = false;
  bool has_cleared_ = false;
  int64_t stranger_step_ = -1;
  // The next checkpoint's, but for its label and time.
  RunRecord next_;
  // The folders of unfinished saves that this job has yet to remove wholly.
  std::set<std::string> remains_;
  // For Prune alone: checkpoints whose removal has begun and failed.
  std::vector<CheckpointInfo> half_removed_;

  std::mutex mutex_;
  RunRecord last_;
  // The run's checkpoints that the job continues or has given up, by sequence number.
  std::vector<CheckpointInfo> history_;
};

}  // namespace shardkeep
