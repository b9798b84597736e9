#include "support/run.h"

#include "shardkeep/base/status.h"

namespace shardkeep::testing {

RunJob::RunJob(int ranks, const Location& root, const CheckpointerOptions& options)
    : job_(ranks), runs_(ranks) {
  RequireOk(job_.Run([&](int rank) -> absl::Status {
    CheckpointerOptions own = options;
    own.comm = job_.comm(rank);
    own.on_log = [&](const std::string& line) { logged.push_back(line); };
    own.run.on_warning = [&](const std::string& warning) { warned.push_back(warning); };
    SK_ASSIGN_OR_RETURN(runs_[rank], Checkpointer::Open(root, own));
    return absl::OkStatus();
  }));
}

State RunJob::At(int64_t step, int rank) const {
  return Map{{"w", Counting(Rows({6}, job_.size()), rank, 10 * static_cast<double>(step))}};
}

absl::Status RunJob::Each(const std::function<absl::Status(int, Checkpointer&)>& body) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the constructor has required it.
  return job_.Run([&](int rank) { return body(rank, *runs_[rank]); });
}

absl::Status RunJob::Start(int64_t step, const SaveDetails& details) {
  return Each([&](int rank, Checkpointer& run) {
    return run.Save(At(step, rank), step, details).status();
  });
}

absl::Status RunJob::Wait() {
  return Each([](int /*rank*/, Checkpointer& run) { return run.Wait(); });
}

absl::Status RunJob::Save(int64_t step, const SaveDetails& details) {
  SK_RETURN_IF_ERROR(Start(step, details));
  return Wait();
}

absl::StatusOr<ResumeResult> RunJob::Resume(const ResumeOptions& options) {
  std::vector<ResumeResult> results(runs_.size());
  states.assign(runs_.size(), State());
  SK_RETURN_IF_ERROR(Each([&](int rank, Checkpointer& run) -> absl::Status {
    SK_ASSIGN_OR_RETURN(results[rank], run.Resume(states[rank] = At(-1, rank), options));
    return absl::OkStatus();
  }));
  for (int rank = 0; rank < job_.size(); ++rank) {
    const ResumeResult& result = results[rank];
    CHECK(
        std::tie(result.source, result.step, result.path, result.report.warnings) ==
        std::tie(results[0].source, results[0].step, results[0].path, results[0].report.warnings));
    if (result.source == ResumeSource::kInitial) continue;
    const int64_t held = result.source == ResumeSource::kRun ? result.step : -1;
    CHECK(NumbersOf(states[rank]["w"]) == NumbersOf(At(held, rank)["w"]));
  }
  return results[0];
}

std::vector<int64_t> RunJob::Steps() {
  std::vector<int64_t> steps;
  RequireOk(Each([&](int rank, Checkpointer& run) -> absl::Status {
    if (rank == 0) {
      SK_ASSIGN_OR_RETURN(steps, run.Steps());
    }
    return absl::OkStatus();
  }));
  return steps;
}

std::string FolderOfStep(const std::string& root, int64_t step) {
  std::string folder;
  for (const CheckpointInfo& info : Ok(ListCheckpoints(root))) {
    if (info.label.step == step) folder = root + "/" + info.name;
  }
  REQUIRE_FALSE(folder.empty());
  return folder;
}

}  // namespace shardkeep::testing
