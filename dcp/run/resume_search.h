// Rank 0's side of a resume: which checkpoint to try next, and what a failed attempt means.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardkeep/dcp/run/resume.h"

namespace shardkeep {

class ResumeSearch {
 public:
  struct Choice {
    // Otherwise it is in `from_run`.
    bool is_own = true;
    CheckpointInfo info;
  };

  ResumeSearch(const RunContext& context, const ResumeOptions& options);

  // Nothing if there is no run to resume. The folders are surveyed anew each time, since another
  // job may be pruning.
  absl::StatusOr<std::optional<Choice>> Next();
  // After the load of the last choice has failed. OK if there is a reason to try another.
  absl::Status Failed(const absl::Status& failure);
  // After that load has succeeded: makes the choice the job's parent.
  void Succeeded();

  void Warn(std::string warning);
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  absl::StatusOr<std::optional<CheckpointInfo>> NewestIn(const RunSurvey& survey, bool is_own);
  // Whether the caller has named something in the job's own folder to start from.
  bool StartsFromInside() const;
  RunFolder& FolderOf(bool is_own);
  void PassOver(bool is_own, const CheckpointInfo& info, const std::string& damage);
  void Mark(bool damaged);

  const RunContext& context_;
  const ResumeOptions& options_;
  RunFolder other_;
  std::optional<RunSurvey> own_survey_;
  // Names, by whether they are in the job's own folder.
  std::map<bool, std::set<std::string>> tried_;
  Choice current_;
  std::vector<std::string> damage_;
  std::vector<std::string> warnings_;
};

}  // namespace shardkeep
