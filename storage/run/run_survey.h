// Everything that a run folder holds, ours and other trainers', and the one decision of which
// checkpoint is the newest. A resume, a load of a run, `ls` and a job's first save all ask here.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardkeep/storage/run/foreign_run.h"
#include "shardkeep/storage/run/run_folder.h"

namespace shardkeep {

class RunSurvey {
 public:
  enum class Role : uint8_t {
    // A job's own folder, which need not exist. Weights at its top are its base model or an export.
    kOwn,
    // A path that the caller has named for reading. It must exist, and may be a single checkpoint.
    kNamed,
  };
  static absl::StatusOr<RunSurvey> Of(RunFolder& run, Role role);

  // What Checkpointers have saved in the folder, as RunFolder::List gives it.
  const std::vector<CheckpointInfo>& native() const { return native_; }
  // As ListCheckpoints.
  std::vector<CheckpointInfo> All() const;

  // Nothing if there is no candidate. With `step`, only checkpoints of that step are candidates.
  // The native ones in `passed_over` are not, and nor are the later steps that those had left
  // behind. A native checkpoint that is marked as damaged is a candidate, since it may have been
  // mended. If the newest is another trainer's and cannot be read, that is the error.
  absl::StatusOr<std::optional<CheckpointInfo>> Newest(
      std::optional<int64_t> step = std::nullopt,
      const std::set<std::string>& passed_over = {}) const;

  // A sentence for each of another trainer's checkpoints that is further on than `chosen`.
  std::vector<std::string> ExplainPassing(const CheckpointInfo& chosen) const;

  // How far the run has got, even if its newest checkpoint is damaged or in doubt.
  std::optional<int64_t> ReachedStep() const;
  std::optional<int64_t> HighestForeignStep() const;
  bool HasReadableForeign() const;

  // For a folder in which Newest has found nothing: an error if it holds anything that looks like
  // a checkpoint.
  absl::Status RefuseLookalikes() const;

 private:
  explicit RunSurvey(Location root) : root_(std::move(root)) {}

  // Another trainer's checkpoints that have gone further than `native`, unknown to it.
  ForeignRun RivalsOf(const CheckpointInfo& native) const;
  absl::StatusOr<std::optional<CheckpointInfo>> Decide(
      std::optional<int64_t> step, const std::set<std::string>& passed_over) const;

  Location root_;
  std::vector<CheckpointInfo> native_;
  std::vector<std::string> other_names_;
  ForeignRun foreign_;
};

// As in run.h. `doubt` gets the error that choosing the newest would give.
absl::StatusOr<std::vector<CheckpointInfo>> ListCheckpoints(const Location& root,
                                                            absl::Status& doubt);

}  // namespace shardkeep
