#include "support/adapter_run.h"

#include <bit>
#include <numeric>

#include "shardkeep/base/status.h"

namespace shardkeep::testing {

Weights::Weights(const std::map<std::string, int64_t>& lengths) {
  for (const auto& [key, length] : lengths) {
    Numbers& numbers = tensors[key] = Numbers(length);
    std::iota(numbers.begin(), numbers.end(), 0.25 * static_cast<double>(tensors.size()));
  }
}

void Weights::Change(const std::string& key) {
  for (double& number : tensors.at(key)) number = static_cast<float>(number + 1);
}

void Weights::FlipBit(const std::string& key, size_t element) {
  double& number = tensors.at(key).at(element);
  number = std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(number)) ^ 1);
}

State Weights::StateOf(int rank, int ranks) const {
  State state;
  for (const auto& [key, numbers] : tensors) {
    const Range own = Chunk(std::ssize(numbers), ranks, rank);
    state[key] = DTensor(Of({numbers.begin() + own.start, numbers.begin() + own.stop}),
                         Rows({std::ssize(numbers)}, ranks));
  }
  state["note"] = note;
  return state;
}

absl::Status Weights::CheckReadFrom(const Location& location) const {
  SK_ASSIGN_OR_RETURN(State state, Read(location));
  for (const auto& [key, numbers] : tensors) {
    if (NumbersOf(state[key]) != numbers) return absl::InternalError(key + " has other numbers");
  }
  return state["note"] == State(note) ? absl::OkStatus()
                                      : absl::InternalError("the note is another");
}

absl::Status Weights::CheckSavedAt(const Location& location) const {
  SK_ASSIGN_OR_RETURN(const VerifyReport report, Verify(location));
  return report.damage.empty() ? CheckReadFrom(location) : absl::DataLossError(report.damage[0]);
}

absl::StatusOr<SaveReport> AdapterRun::Save(const Weights& weights, int64_t step,
                                            const SaveDetails& details) {
  SK_RETURN_IF_ERROR(Each([&](int rank, Checkpointer& run) -> absl::Status {
    SK_ASSIGN_OR_RETURN(const SaveHandle handle,
                        run.Save(weights.StateOf(rank, ranks_), step, details));
    SK_ASSIGN_OR_RETURN(SaveReport report, handle.Result());
    if (rank == 0) last = std::move(report);
    return run.Wait();
  }));
  return last;
}

absl::StatusOr<int64_t> AdapterRun::Resume(const Weights& wanted) {
  Weights blank = wanted;
  for (const auto& [key, numbers] : wanted.tensors) blank.Change(key);
  std::vector<ResumeResult> results(ranks_);
  states.resize(ranks_);
  SK_RETURN_IF_ERROR(Each([&](int rank, Checkpointer& run) -> absl::Status {
    SK_ASSIGN_OR_RETURN(results[rank], run.Resume(states[rank] = blank.StateOf(rank, ranks_)));
    return absl::OkStatus();
  }));
  for (int rank = 0; results[0].source != ResumeSource::kFresh && rank < ranks_; ++rank) {
    State own = wanted.StateOf(rank, ranks_);
    for (const auto& [key, numbers] : wanted.tensors) {
      if (NumbersOf(states[rank][key]) != NumbersOf(own[key]))
        return absl::InternalError(key + " has other numbers");
    }
  }
  return results[0].step;
}

}  // namespace shardkeep::testing
