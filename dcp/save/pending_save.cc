#include "shardkeep/dcp/save/pending_save.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <set>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/async.h"
#include "shardkeep/dcp/comm/interrupt.h"
#include "shardkeep/dcp/comm/session.h"

namespace shardkeep {

// The saves of this process that are under way, or have failed without this rank being told. At
// exit, the registry waits for them and prints those failures.
class PendingSave::Registry {
 public:
  static Registry& Get() {
    static Registry& registry = *new Registry;
    return registry;
  }

  void Add(std::shared_ptr<PendingSave> save) {
    const std::scoped_lock lock(mutex_);
    process_ = ::getpid();
    saves_.insert(std::move(save));
  }

  // Removes `save`, and returns whether it was in the registry.
  bool Remove(const std::shared_ptr<PendingSave>& save) {
    const std::scoped_lock lock(mutex_);
    return saves_.erase(save) > 0;
  }

  // Waits for every registered save, and returns the saves whose wait succeeded.
  std::vector<std::shared_ptr<PendingSave>> AwaitAll() {
    std::vector<std::shared_ptr<PendingSave>> done;
    // A forked child has none of the threads, and perhaps a locked mutex.
    if (process_ != ::getpid()) return done;
    // A save may start another PendingSave as it ends, so the set is searched again after each
    // wait.
    std::set<std::shared_ptr<PendingSave>> seen;
    while (const std::shared_ptr<PendingSave> save = AnyBut(seen)) {
      seen.insert(save);
      if (save->Await(Stage::kDone).ok()) done.push_back(save);
    }
    return done;
  }

 private:
  Registry() {
    std::atexit([] { Get().FinishAll(); });
  }

  std::shared_ptr<PendingSave> AnyBut(const std::set<std::shared_ptr<PendingSave>>& seen) {
    const std::scoped_lock lock(mutex_);
    const auto found =
        std::ranges::find_if(saves_, [&](const auto& save) { return !seen.contains(save); });
    return found == saves_.end() ? nullptr : *found;
  }

  void FinishAll() {
    bool failed = false;
    for (const std::shared_ptr<PendingSave>& save : AwaitAll()) {
      const absl::Status failure = save->TakeUntoldFailure();
      if (failure.ok()) continue;
      failed = true;
      std::fputs(absl::StrCat("shardkeep: error: ", failure.message(), "\n").c_str(), stderr);
    }
    if (!failed) return;
    // _Exit is the only way to change the exit status from an atexit handler.
    std::fflush(nullptr);
    std::_Exit(EXIT_FAILURE);
  }

  std::mutex mutex_;
  std::atomic<pid_t> process_ = 0;
  std::set<std::shared_ptr<PendingSave>> saves_;
};

void PendingSave::AwaitAll() { Registry::Get().AwaitAll(); }

PendingSave::PendingSave(std::function<absl::Status()> check)
    : process_(::getpid()), check_(std::move(check)) {}

void PendingSave::Start(std::function<Ending()> body) {
  const std::scoped_lock lock(mutex_);
  std::thread thread([self = shared_from_this(), body = std::move(body)]() mutable {
    Ending ending;
    const absl::Status ran = Guarded([&] {
      ending = body();
      return absl::OkStatus();
    });
    if (!ran.ok()) ending = {ran};
    body = nullptr;
    self->End(std::move(ending));
  });
  thread_ = thread.get_id();
  thread.detach();
  Registry::Get().Add(shared_from_this());
}

void PendingSave::End(Ending ending) {
  std::unique_lock lock(mutex_);
  std::function<absl::Status()> check = std::exchange(check_, nullptr);
  lock.unlock();
  check = nullptr;
  lock.lock();
  ending_ = std::move(ending);
  if (ending_.result.ok() || ending_.told) Registry::Get().Remove(shared_from_this());
  stage_ = Stage::kDone;
  advanced_.notify_all();
}

bool PendingSave::is_inherited() const { return process_ != ::getpid(); }

void PendingSave::Reach(Stage stage) {
  const std::scoped_lock lock(mutex_);
  stage_ = std::max(stage_, stage);
  advanced_.notify_all();
}

bool PendingSave::HasReached(Stage stage) {
  if (is_inherited()) return true;
  const std::scoped_lock lock(mutex_);
  return stage_ >= stage;
}

absl::Status PendingSave::Await(Stage stage) {
  if (is_inherited()) {
    return absl::FailedPreconditionError("a forked process cannot wait for its parent's save");
  }
  std::unique_lock lock(mutex_);
  if (stage_ < stage && thread_ == std::this_thread::get_id()) {
    return absl::FailedPreconditionError("a callback cannot wait for the save that called it");
  }
  const auto reached = [&] { return stage_ >= stage; };
  if (!InterruptScope::IsActive()) advanced_.wait(lock, reached);
  while (!advanced_.wait_for(lock, InterruptScope::kInterval, reached)) {
    lock.unlock();
    SK_RETURN_IF_ERROR(InterruptScope::Check());
    lock.lock();
  }
  return absl::OkStatus();
}

absl::Status PendingSave::ConfirmStaged() {
  SK_RETURN_IF_ERROR(Await(Stage::kStaged));
  // The check owns tensors. It is declared before the lock so that they are freed after unlocking.
  std::function<absl::Status()> check;
  const std::scoped_lock lock(mutex_);
  check.swap(check_);
  if (check) checked_ = check();
  return checked_;
}

absl::StatusOr<SaveReport> PendingSave::result() {
  const std::scoped_lock lock(mutex_);
  return ending_.result;
}

absl::StatusOr<SaveReport> PendingSave::TakeResult() {
  Registry::Get().Remove(shared_from_this());
  return result();
}

absl::Status PendingSave::failure() {
  const std::scoped_lock lock(mutex_);
  if (ending_.told) return absl::OkStatus();
  return Within("a save in the background failed", ending_.result.status());
}

absl::Status PendingSave::TakeUntoldFailure() {
  return Registry::Get().Remove(shared_from_this()) ? failure() : absl::OkStatus();
}

bool PendingSave::failed_in_call() {
  const std::scoped_lock lock(mutex_);
  return ending_.told;
}

absl::Status AwaitLastSave(Communicator& comm) {
  const std::shared_ptr<PendingSave> last = comm.session().last_save.Get();
  if (last == nullptr || last->is_inherited()) return absl::OkStatus();
  return last->Await(PendingSave::Stage::kDone);
}

// An error of the check also fails the save, and reaches the caller as the save's result.
void SaveHandle::WaitStaged() const { save_->ConfirmStaged().IgnoreError(); }

bool SaveHandle::Done() const { return save_->HasReached(PendingSave::Stage::kDone); }

absl::StatusOr<SaveReport> SaveHandle::Result() const {
  SK_RETURN_IF_ERROR(save_->Await(PendingSave::Stage::kDone));
  return save_->TakeResult();
}

absl::StatusOr<SaveReport> SaveHandle::Peek() const {
  SK_RETURN_IF_ERROR(save_->Await(PendingSave::Stage::kDone));
  return save_->result();
}

}  // namespace shardkeep
