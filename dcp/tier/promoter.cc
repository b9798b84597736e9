#include "shardkeep/dcp/tier/promoter.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/comm/interrupt.h"
#include "shardkeep/dcp/save/snapshot_memory.h"

namespace shardkeep {
namespace {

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
  SK_ASSIGN_OR_RETURN(const int64_t is_replaced,
                      Operation::RunWithResult<int64_t>(comm_, options, agree));
  return is_replaced != 0 ? absl::OkStatus() : perform_(job);
}

PendingSave::Ending Promoter::RunFirst() {
  YieldToTraining();
  std::unique_lock lock(mutex_);
  Job job = queue_.front();
  lock.unlock();
  absl::Status status = Guarded([&] { return Run(job); });
  if (job.checkpoint == nullptr) {
    // The job that took this one's place will meet the same fault.
    status = absl::OkStatus();
  } else if (!status.ok() && !HasTag(status, kAfterCommitTag)) {
    status = Within(absl::StrCat("step ", job.checkpoint->record().label.step,
                                 " is in the local tier, but has not reached the run folder"),
                    status);
  }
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

std::set<std::string> Promoter::Names() const {
  const std::scoped_lock lock(mutex_);
  std::set<std::string> names;
  for (const Job& job : queue_) {
    if (job.checkpoint != nullptr) names.insert(job.checkpoint->folder.Name());
  }
  return names;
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
