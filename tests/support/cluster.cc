#include "support/cluster.h"

#include <algorithm>
#include <thread>

#include "shardkeep/base/status.h"

namespace shardkeep::testing {

TierJob::TierJob(const Location& root, const std::vector<Location>& locals,
                 const CheckpointerOptions& options)
    : job_(static_cast<int>(locals.size())), runs_(locals.size()) {
  RequireOk(job_.Run([&](int rank) -> absl::Status {
    CheckpointerOptions own = options;
    own.comm = job_.comm(rank);
    own.local = locals[rank];
    own.quiet = true;
    own.run.on_warning = [this](const std::string& warning) {
      const std::scoped_lock lock(mutex_);
      warnings_ += warning + "\n";
    };
    SK_ASSIGN_OR_RETURN(runs_[rank], Checkpointer::Open(root, own));
    return absl::OkStatus();
  }));
}

TierJob::~TierJob() {
  std::vector<std::jthread> ranks;
  ranks.reserve(runs_.size());
  for (std::optional<Checkpointer>& run : runs_) ranks.emplace_back([&run] { run.reset(); });
}

absl::Status TierJob::Each(const std::function<absl::Status(int, Checkpointer&)>& body) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the constructor has required it.
  return job_.Run([&](int rank) { return body(rank, *runs_[rank]); });
}

absl::StatusOr<SaveReport> TierJob::Save(const Weights& weights, int64_t step,
                                         const SaveDetails& details) {
  SK_RETURN_IF_ERROR(Each([&](int rank, Checkpointer& run) -> absl::Status {
    State state = weights.StateOf(rank, job_.size());
    state["saved_at"] = PerRank(step);
    SK_ASSIGN_OR_RETURN(const SaveHandle handle, run.Save(state, step, details));
    SK_ASSIGN_OR_RETURN(job_.saves[rank], handle.Result());
    return absl::OkStatus();
  }));
  return job_.saves[0];
}

absl::StatusOr<ResumeResult> TierJob::Resume(const std::function<Weights(int64_t)>& weights_at,
                                             const ResumeOptions& options) {
  const int ranks = job_.size();
  Weights blank = weights_at(0);
  for (const auto& [key, numbers] : weights_at(0).tensors) blank.Change(key);
  std::vector<State> states(ranks);
  std::vector<ResumeResult> results(ranks);
  SK_RETURN_IF_ERROR(Each([&](int rank, Checkpointer& run) -> absl::Status {
    SK_ASSIGN_OR_RETURN(results[rank],
                        run.Resume(states[rank] = blank.StateOf(rank, ranks), options));
    return absl::OkStatus();
  }));
  const ResumeResult& first = results[0];
  const Weights wanted = first.source == ResumeSource::kFresh ? blank : weights_at(first.step);
  for (int rank = 0; rank < ranks; ++rank) {
    const ResumeResult& own = results[rank];
    CHECK(std::tie(own.step, own.local, own.lost_step, own.report.warnings) ==
          std::tie(first.step, first.local, first.lost_step, first.report.warnings));
    State right = wanted.StateOf(rank, ranks);
    for (const auto& [key, numbers] : wanted.tensors)
      REQUIRE((NumbersOf(states[rank][key]) == NumbersOf(right[key])));
  }
  return first;
}

absl::Status TierJob::Wait() {
  return Each([](int /*rank*/, Checkpointer& run) { return run.Wait(); });
}

absl::Status TierJob::Close() {
  return Each([](int /*rank*/, Checkpointer& run) { return run.Close(); });
}

std::string TierJob::TakeWarnings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warnings_, "");
}

std::vector<int64_t> StepsIn(const Location& root) {
  const auto listed = ListCheckpoints(root);
  RequireOk(IgnoreAbsence(listed.status()));
  std::vector<int64_t> steps;
  for (const CheckpointInfo& info : listed.value_or(std::vector<CheckpointInfo>())) {
    if (info.condition == Condition::kCommitted) steps.push_back(info.label.step);
  }
  return steps;
}

std::vector<std::string> FilesUnder(const std::string& folder) {
  std::vector<std::string> files;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder, ignored)) {
    if (entry.is_regular_file()) files.push_back(entry.path());
  }
  std::ranges::sort(files);
  return files;
}

}  // namespace shardkeep::testing
