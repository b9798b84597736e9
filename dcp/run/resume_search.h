// Rank 0's side of a resume: which checkpoint to try next, and what a failed attempt means.
// resume.cc calls Next, loads the choice on all ranks, and reports back with Failed or Succeeded.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardkeep/dcp/run/resume.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {

class ResumeSearch {
 public:
  struct Choice {
    // Whether the checkpoint is in the job's own run folder, and not in `from_run`.
    bool is_own = true;
    CheckpointInfo info;
  };

  // Both arguments must outlive the search.
  ResumeSearch(const RunContext& context, const ResumeOptions& options);

  // Sets the checkpoints that the nodes of the local tier have an index of.
  void SetLocal(std::vector<CheckpointInfo> local) { untried_local_ = local_ = std::move(local); }

  // Returns the next checkpoint to try, or nullopt if there is no run to resume. Returns an error
  // if every checkpoint has been tried in vain, or none has the wanted step. Each call lists the
  // folders again, since another job may be pruning.
  absl::StatusOr<std::optional<Choice>> Next();
  // Records that the load of the last choice has failed, and marks a damaged checkpoint of the
  // job's own run. Returns OK if another checkpoint should be tried, because this one is damaged or
  // has been removed. Otherwise returns the error that ends the resume.
  absl::Status Failed(const absl::Status& failure);
  // Records that the load of the last choice has succeeded. Tells the Lineage that the job
  // continues from that checkpoint, and clears its mark of damage, if it has one.
  void Succeeded();

  // Returns what the search has found of the local tier, and logs its warnings. `has_loaded` says
  // whether the last choice was loaded.
  proto::TierFindings TierFindings(bool has_loaded) const;

  // Passes a warning to the log, and keeps it for warnings().
  void Warn(std::string warning);
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  // Returns the newest untried checkpoint of `survey` that the options allow, or nullopt.
  absl::StatusOr<std::optional<CheckpointInfo>> NewestIn(const RunSurvey& survey, bool is_own);
  // Does what Failed does, for a checkpoint of the local tier.
  absl::Status LocalFailed(const absl::Status& failure);
  // Returns a warning if the run's last job may have left later steps on nodes that are out of
  // reach.
  std::optional<std::string> WarnOfUnseen() const;
  // Returns whether `initial` or `from_run` lies inside the job's own run folder.
  bool StartsFromInside() const;
  RunFolder& FolderOf(bool is_own);
  // Records a damaged checkpoint as tried, and warns of it.
  void PassOver(bool is_own, const CheckpointInfo& info, const std::string& damage);
  // Sets or clears the mark of damage on the last choice, unless it is in `from_run`.
  void Mark(bool damaged);

  const RunContext& context_;
  const ResumeOptions& options_;
  // The folder of `from_run`.
  RunFolder other_;
  std::optional<RunSurvey> own_survey_;
  // The names of the checkpoints not to try again: under true those of the job's own folder, and
  // under false those of `from_run`.
  std::map<bool, std::set<std::string>> tried_;
  Choice current_;
  // The checkpoints of the local tier, and those not yet given up. One whose load has failed once
  // counts as damaged, and is tried again with only the copies that are sound.
  std::vector<CheckpointInfo> local_;
  std::vector<CheckpointInfo> untried_local_;
  // The steps of the local checkpoints that have been given up, each with the reason.
  std::map<int64_t, std::string> lost_;
  // What was wrong with each damaged checkpoint that was passed over.
  std::vector<std::string> damage_;
  std::vector<std::string> warnings_;
};

}  // namespace shardkeep
