// RunJob is a job of threads with a Checkpointer on each rank. The tests in tests/dcp/run use it to
// play one training job in a run folder.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/job.h"

namespace shardkeep::testing {

class RunJob {
 public:
  // Opens a Checkpointer at `root` on every rank. Log lines and warnings go to `logged` and
  // `warned`, and are not printed.
  RunJob(int ranks, const Location& root, const CheckpointerOptions& options = {});

  // Returns a rank's state at `step`: the tensor "w", sharded by rows, whose 6 elements count up
  // from 10 times the step.
  State At(int64_t step, int rank) const;

  // Runs `body` on every rank, with the rank's Checkpointer, and returns the ranks' common status.
  absl::Status Each(const std::function<absl::Status(int rank, Checkpointer&)>& body);

  // Start and Save both save At(step) on every rank. Only Save waits for the save to end.
  absl::Status Start(int64_t step, const SaveDetails& details = {});
  absl::Status Save(int64_t step, const SaveDetails& details = {});
  absl::Status Wait();

  // Resumes into At(-1), and checks that the ranks get the same result. A resume from a run must
  // also give the values of the returned step, and a fresh start must leave the state alone.
  absl::StatusOr<ResumeResult> Resume(const ResumeOptions& options = {});

  std::vector<int64_t> Steps();

  std::vector<std::string> logged;
  std::vector<std::string> warned;
  // The ranks' states after the last Resume.
  std::vector<State> states;

 private:
  Job job_;
  std::vector<std::optional<Checkpointer>> runs_;
};

// Returns the folder of the newest checkpoint of `step` in the run at `root`. Fails the test if
// there is none.
std::string FolderOfStep(const std::string& root, int64_t step);

}  // namespace shardkeep::testing
