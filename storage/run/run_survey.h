// Everything that a run folder holds, native and foreign, and the one decision of which checkpoint
// is the newest. A resume (dcp/run/resume_search.cc), OpenCheckpoint on a run, ListCheckpoints and
// a job's first save (Lineage::Admit) all ask here.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardkeep/storage/run/foreign_run.h"
#include "shardkeep/storage/run/run_folder.h"
#include "shardkeep/storage/run/tier_folder.h"

namespace shardkeep {

// What a run folder held when it was listed.
class RunSurvey {
 public:
  // What the surveyed folder is to the caller.
  enum class Role : uint8_t {
    // A job's own folder, which need not exist. Weights at its top are its base model or an export.
    kOwn,
    // A path that the caller has named for reading. It must exist, and may be a single checkpoint.
    kNamed,
  };
  // Lists the run folder, and opens the foreign checkpoints in it for their counters.
  static absl::StatusOr<RunSurvey> Of(RunFolder& run, Role role);

  // Returns what Checkpointers have saved in the folder, as RunFolder::List gives it.
  const std::vector<CheckpointInfo>& native() const { return native_; }
  // Returns all checkpoints, the foreign before the native, except that the newest is moved to the
  // end.
  std::vector<CheckpointInfo> All() const;

  // Returns the run's TierMark, unless it has none, or another job has saved in the run folder
  // since.
  const std::optional<TierMark>& tier() const { return tier_; }
  // Returns the error of reading the mark, if that has failed.
  const absl::Status& tier_fault() const { return tier_fault_; }
  // Returns whether a checkpoint of the local tier is part of the run's history.
  bool Admits(const RunRecord& local) const;
  // Returns the copy that the run folder has of a local checkpoint, or null. Prefers a sound one.
  const CheckpointInfo* TwinOf(const RunRecord& local) const;
  // Returns whether the run folder has a sound twin of a local checkpoint or, unless that is
  // pinned or exported, a sound checkpoint that continues it.
  bool HasCaughtUpWith(const CheckpointInfo& local) const;
  // Adds to native() those checkpoints of the local tier that are admitted and have no twin. Fails
  // if the mark could not be read for another reason than damage, since a later try may succeed.
  absl::Status AddLocal(const std::vector<CheckpointInfo>& local);

  // Returns the newest checkpoint, or nullopt if none counts. With `step`, only checkpoints of that
  // step count. `passed_over` names native checkpoints that do not count; nor does a checkpoint of
  // a higher step that one of those had seen and left behind. A native checkpoint that is marked as
  // damaged does count, since it may have been mended. Returns an error if the newest is in doubt,
  // or is foreign and cannot be read.
  absl::StatusOr<std::optional<CheckpointInfo>> Newest(
      std::optional<int64_t> step = std::nullopt,
      const std::set<std::string>& passed_over = {}) const;

  // Returns a warning for each foreign checkpoint that is further on than `chosen`, and was passed
  // over because it is unfinished or the run's pointer names `chosen`. Empty if `chosen` is native.
  std::vector<std::string> ExplainPassing(const CheckpointInfo& chosen) const;

  // Returns the step that the run has reached, even if its newest checkpoint is damaged or in
  // doubt. nullopt if no checkpoint gives a step.
  std::optional<int64_t> ReachedStep() const;
  // Returns the highest step of a foreign checkpoint that is not unfinished, or nullopt.
  std::optional<int64_t> HighestForeignStep() const;
  bool HasReadableForeign() const;

  // Returns an error if the folder holds anything that looks like a checkpoint. For a folder in
  // which Newest has found nothing, so that a job does not start afresh by mistake.
  absl::Status RefuseLookalikes() const;

 private:
  explicit RunSurvey(Location root) : root_(std::move(root)) {}

  void ReadMark();
  // Returns the foreign checkpoints that have gone further than `native`, and that it did not know
  // of.
  ForeignRun RivalsOf(const CheckpointInfo& native) const;
  absl::StatusOr<std::optional<CheckpointInfo>> Decide(
      std::optional<int64_t> step, const std::set<std::string>& passed_over) const;

  Location root_;
  std::vector<CheckpointInfo> native_;
  std::vector<std::string> other_names_;
  ForeignRun foreign_;
  std::optional<TierMark> tier_;
  absl::Status tier_fault_;
};

}  // namespace shardkeep
