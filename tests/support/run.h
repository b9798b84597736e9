// A job of threads with a Checkpointer on each rank.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/job.h"

namespace shardkeep::testing {

class RunJob {
 public:
  // The log and the warnings are kept, not printed.
  RunJob(int ranks, const Location& root, const CheckpointerOptions& options = {});

  // "w", of 6 elements from 10 times the step, by rows.
  State At(int64_t step, int rank) const;

  absl::Status Each(const std::function<absl::Status(int rank, Checkpointer&)>& body);

  // Saves At(step). Start does not wait.
  absl::Status Start(int64_t step, const SaveDetails& details = {});
  absl::Status Save(int64_t step, const SaveDetails& details = {});
  absl::Status Wait();

  // Resumes into At(-1), and checks that it then holds the values of the step that is returned.
  absl::StatusOr<ResumeResult> Resume(const ResumeOptions& options = {});

  std::vector<int64_t> Steps();

  std::vector<std::string> logged;
  std::vector<std::string> warned;
  // After Resume.
  std::vector<State> states;

 private:
  Job job_;
  std::vector<std::optional<Checkpointer>> runs_;
};

// The folder of a run's newest checkpoint of a step.
std::string FolderOfStep(const std::string& root, int64_t step);

}  // namespace shardkeep::testing
