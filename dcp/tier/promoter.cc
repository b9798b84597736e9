#include "shardkeep/dcp/tier/promoter.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/comm/interrupt.h"
#include "shardkeep/dcp/save/snapshot_memory.h"

namespace shardkeep {
namespace {

// Each owed job keeps a checkpoint's files on the nodes.
constexpr size_t kMostOwed = 5;

// Of two jobs that failed, the one with the lower result is the more worth trying again.
std::pair<bool, double> RankOf(const Promoter::Job& job) {
  return {!job.required, job.required ? 0 : job.score.value_or(0)};
}

// Keeps the exit of the process from reporting the failure of `save`.
void CountAsTold(const std::shared_ptr<PendingSave>& save) {
  const InterruptScope none(nullptr);
  if (save != nullptr && save->Await(PendingSave::Stage::kDone).ok())
    save->TakeUntoldFailure().IgnoreError();
}

}  // namespace

Promoter::~Promoter() {
  const InterruptScope none(nullptr);
  Await().IgnoreError();
}

int64_t Promoter::Add(Job job) {
  const std::scoped_lock lock(mutex_);
  for (Job& waiting : queue_ | std::views::drop(1)) {
    const bool is_outdone = !waiting.score || (job.score && *job.score <= *waiting.score);
    if (!waiting.required && is_outdone) waiting.checkpoint = nullptr;
  }
  queue_.push_back(std::move(job));
  if (queue_.size() == 1) StartFirst();
  return ended_ + std::ssize(queue_);
}

void Promoter::StartFirst() {
  const auto next = std::make_shared<PendingSave>(nullptr);
  const absl::Status started = Guarded([&] {
    next->Start([this] { return RunFirst(); });
    return absl::OkStatus();
  });
  if (started.ok()) {
    running_ = next;
    return;
  }
  next->End({started});
  for (; !queue_.empty(); queue_.pop_front()) failures_[++ended_] = {started, next};
}

absl::Status Promoter::Run(const Job& job) {
  RunOptions options = options_;
  options.timeouts.absent =
      std::min(options.timeouts.absent, job.patience.value_or(options.timeouts.absent));
  const auto agree = [&](Operation& operation) {
    return operation.AgreeOnGreatest("a copy to the run folder", {}, job.checkpoint ? 0 : 1);
  };
  const auto is_replaced = Operation::RunWithResult<int64_t>(comm_, options, agree);
  // The job that took this one's place will meet any fault that this one has.
  if (job.checkpoint == nullptr || is_replaced.value_or(0) != 0) return absl::OkStatus();
  if (!is_replaced.ok()) return Settle(job, is_replaced.status());
  const auto attempt = [&](const Job& one) {
    return Settle(one, Guarded([&] { return perform_(one); }));
  };
  SK_RETURN_IF_ERROR(attempt(job));
  std::unique_lock lock(mutex_);
  const std::vector<Job> owed = owed_;
  lock.unlock();
  absl::Status status;
  for (const Job& earlier : owed) status.Update(attempt(earlier));
  return status;
}

absl::Status Promoter::Settle(const Job& job, const absl::Status& status) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(owed_, [&](const Job& owed) { return owed.checkpoint == job.checkpoint; });
  if (status.ok() || HasTag(status, kAfterCommitTag)) return status;
  const auto step_of = [](const Job& one) {
    return absl::StrCat("step ", one.checkpoint->record().label.step);
  };
  std::string fate = "leave the local tier with a later save";
  if ((job.required || job.score) && !absl::IsDataLoss(status)) {
    const auto least = std::ranges::max_element(owed_, {}, RankOf);
    // After a timeout, the ranks cannot copy anything together again.
    const char* retry = absl::IsDeadlineExceeded(status) ? "stay on the nodes" : "be tried again";
    if (owed_.size() < kMostOwed) {
      fate = retry;
      owed_.push_back(job);
    } else if (RankOf(job) < RankOf(*least)) {
      fate = absl::StrCat(retry, " in place of ", step_of(*least));
      owed_.erase(least);
      owed_.push_back(job);
    }
  }
  return Within(absl::StrCat(step_of(job), " has not reached the run folder, and will ", fate),
                status);
}

PendingSave::Ending Promoter::RunFirst() {
  YieldToTraining();
  std::unique_lock lock(mutex_);
  Job job = queue_.front();
  lock.unlock();
  const absl::Status status = Guarded([&] { return Run(job); });
  // Warn at once, because the caller may not ask for a long time.
  if (!status.ok() && (comm_->rank() == 0 || job.patience))
    Warn(options_, std::string(status.message()));
  job = {};

  lock.lock();
  queue_.pop_front();
  ++ended_;
  if (!status.ok()) failures_[ended_] = {status, running_};
  if (!queue_.empty()) StartFirst();
  if (status.ok()) return {SaveReport()};
  return {status};
}

bool Promoter::IsIdle() const {
  const std::scoped_lock lock(mutex_);
  return queue_.empty();
}

std::vector<std::shared_ptr<const LocalCheckpoint>> Promoter::Checkpoints() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<const LocalCheckpoint>> checkpoints;
  for (const Job& job : queue_) {
    if (job.checkpoint != nullptr) checkpoints.push_back(job.checkpoint);
  }
  for (const Job& job : owed_) checkpoints.push_back(job.checkpoint);
  return checkpoints;
}

void Promoter::ForgetOwed() {
  const std::scoped_lock lock(mutex_);
  owed_.clear();
}

void Promoter::DropClaims() {
  const std::scoped_lock lock(mutex_);
  for (Job& job : owed_) job.claim = nullptr;
}

absl::Status Promoter::AwaitUntil(const std::function<bool()>& is_enough) {
  for (std::shared_ptr<PendingSave> awaited;;) {
    std::unique_lock lock(mutex_);
    if (is_enough() || running_ == awaited) return absl::OkStatus();
    awaited = running_;
    lock.unlock();
    SK_RETURN_IF_ERROR(awaited->Await(PendingSave::Stage::kDone));
  }
}

absl::Status Promoter::Await(size_t most) {
  const auto has_checkpoint = [](const Job& job) { return job.checkpoint != nullptr; };
  return AwaitUntil([&] {
    return most > 0 && std::cmp_less_equal(std::ranges::count_if(queue_, has_checkpoint), most);
  });
}

int64_t Promoter::FirstUntold() const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [number, failure] : failures_) {
    if (failure.untold != nullptr) return number;
  }
  return 0;
}

absl::Status Promoter::Tell(int64_t number) {
  SK_RETURN_IF_ERROR(AwaitUntil([&] { return ended_ >= number; }));
  std::unique_lock lock(mutex_);
  const auto found = failures_.extract(number);
  lock.unlock();
  if (found.empty()) return absl::OkStatus();
  CountAsTold(found.mapped().untold);
  return found.mapped().status;
}

absl::Status Promoter::TakeUntold() {
  absl::Status first;
  std::vector<std::shared_ptr<PendingSave>> saves;
  {
    const std::scoped_lock lock(mutex_);
    for (auto& [number, failure] : failures_) {
      if (failure.untold == nullptr) continue;
      first.Update(failure.status);
      saves.push_back(std::exchange(failure.untold, nullptr));
    }
  }
  std::ranges::for_each(saves, CountAsTold);
  return first;
}

}  // namespace shardkeep
