// Jobs of threads with a local tier, whose nodes are folders. The tests in tests/dcp/tier and
// tests/crash use them.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "support/adapter_run.h"

namespace shardkeep::testing {

class TierJob {
 public:
  // `locals` has each rank's option `local`.
  TierJob(const Location& root, const std::vector<Location>& locals,
          const CheckpointerOptions& options = {});
  TierJob(const TierJob&) = delete;
  TierJob& operator=(const TierJob&) = delete;
  // Destroys the ranks' Checkpointers side by side, as processes would.
  ~TierJob();

  // Runs `body` on every rank, and returns the ranks' common status.
  absl::Status Each(const std::function<absl::Status(int rank, Checkpointer&)>& body);
  // Returns rank 0's report once the save has ended. Does not wait for the run folder.
  absl::StatusOr<SaveReport> Save(const Weights& weights, int64_t step,
                                  const SaveDetails& details = {});
  // Returns rank 0's result, after checking that every rank has the weights of that step.
  absl::StatusOr<ResumeResult> Resume(const std::function<Weights(int64_t step)>& weights_at,
                                      const ResumeOptions& options = {});
  absl::Status Wait();
  absl::Status Close();

  // Returns the warnings since the last call, one to a line.
  std::string TakeWarnings();

 private:
  Job job_;
  std::mutex mutex_;
  std::string warnings_;
  std::vector<std::optional<Checkpointer>> runs_;
};

// Returns the steps of the committed checkpoints in the run folder `root`, oldest first.
std::vector<int64_t> StepsIn(const Location& root);
// Returns the paths of the regular files anywhere under `folder`, sorted.
std::vector<std::string> FilesUnder(const std::string& folder);

}  // namespace shardkeep::testing
