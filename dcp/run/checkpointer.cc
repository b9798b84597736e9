// Implements the Checkpointer of dcp/checkpointer.h, which training loops and the Python binding
// call. It joins the saves of dcp/save/, the resume of this folder and the run folders of
// storage/run/.
#include "shardkeep/dcp/checkpointer.h"

#include <unistd.h>

#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/interrupt.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/run/added_parts.h"
#include "shardkeep/dcp/run/resume.h"
#include "shardkeep/dcp/run/run_exports.h"
#include "shardkeep/dcp/run/save_trigger.h"
#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/dcp/save/save.h"
#include "shardkeep/storage/assets.h"
#include "shardkeep/storage/destinations/run_destination.h"
#include "shardkeep/storage/run/run_listing.h"

namespace shardkeep {
namespace {

absl::Status CheckIsRunFolder(const Location& root) {
  const absl::StatusOr<FileInfo> info = root.store().Stat(root.path());
  if (!info.ok()) return IgnoreAbsence(info.status());
  if (!info->is_folder) {
    return absl::InvalidArgumentError(Quoted(root.path()) + " is a file, and a run is a folder");
  }
  const absl::Status index = root.store().Stat((root / kIndexName).path()).status();
  if (!index.ok()) return IgnoreAbsence(index);
  return absl::InvalidArgumentError(
      Quoted(root.path()) +
      " is one checkpoint, not a run folder. To start from it, give it to Resume as `initial`");
}

}  // namespace

class Checkpointer::Impl {
 public:
  Impl(const Location& root, CheckpointerOptions options)
      : options_(std::move(options)), spelling_(root.Spelling()), folder_(root.Resolved()) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  // Waits for the last save and the pruning, whose threads refer to this object.
  ~Impl() {
    const InterruptScope none(nullptr);
    DisownTierIfForked();
    if (last_ != nullptr) last_->Await(PendingSave::Stage::kDone).IgnoreError();
    if (tier_ != nullptr && trigger_) tier_->Close(false).IgnoreError();
    if (tier_ != nullptr) tier_->Await().IgnoreError();
    AwaitPruning();
  }

  absl::Status Open() {
    // The tier's mirrors and that save's would share a transport.
    if (options_.local) SK_RETURN_IF_ERROR(AwaitLastSave(*options_.comm));
    return Operation::Run(options_.comm, log_.run(), [&](Operation& operation) {
      SK_RETURN_IF_ERROR(spelling_.status());
      SK_RETURN_IF_ERROR(
          folder_.root().store().Require(Need::kDurableWrites, folder_.root().path()));
      SK_RETURN_IF_ERROR(options_.retention.Validate());
      if (options_.deferred && !options_.background) {
        return absl::InvalidArgumentError("`deferred` needs `background`");
      }
      if (options_.device_memory && !options_.background) {
        return absl::InvalidArgumentError("`device_memory` needs `background`");
      }
      SK_RETURN_IF_ERROR(CheckAssets(options_.assets));
      if (options_.export_every.value_or(1) < 1) {
        return absl::InvalidArgumentError("`export_every` must be positive");
      }
      SK_RETURN_IF_ERROR(LocalTier::Validate(options_));
      SK_ASSIGN_OR_RETURN(const NamedValues export_terms, exports_.Terms());
      SK_RETURN_IF_ERROR(operation.Agree("Checkpointer::Open", export_terms));
      SK_ASSIGN_OR_RETURN(trigger_, SaveTrigger::Make(options_.when));
      const When& when = options_.when;
      SK_RETURN_IF_ERROR(operation.Agree(
          "Checkpointer::Open",
          {{"the run folder", *spelling_},
           {"`start_over`", absl::StrCat(options_.start_over)},
           {"`incremental`", absl::StrCat(options_.incremental)},
           {"`background`", absl::StrCat(options_.background)},
           {"whether there is a `local`", absl::StrCat(options_.local.has_value())},
           {"`durable_every`", absl::StrCat(options_.durable_every.value_or(0))},
           {"`mirrors`", absl::StrCat(options_.mirrors)},
           {"`keep_every`",
            absl::StrCat(options_.local ? options_.retention.keep_every.value_or(0) : 0)},
           {"`metric`",
            options_.local
                ? absl::StrCat(options_.retention.metric,
                               options_.retention.higher_is_better ? ", higher is better" : "")
                : ""},
           {"whether there is a trace", absl::StrCat(!options_.trace_file.empty())},
           {"`when`", absl::StrFormat("%d steps, %g s, %d signals, checked each %d",
                                      when.every_steps.value_or(0), when.every_seconds.value_or(0),
                                      when.signals.size(), when.check_steps)}}));
      SK_RETURN_IF_ERROR(operation.OnRank0([&] {
        SK_RETURN_IF_ERROR(CheckIsRunFolder(folder_.root()));
        return log_.OpenTrace();
      }));
      return options_.local ? OpenTier(operation, *options_.local, export_terms) : absl::OkStatus();
    });
  }

  absl::StatusOr<ResumeResult> Resume(State& state, const ResumeOptions& options) {
    SK_ASSIGN_OR_RETURN(SaveTrigger* const trigger, IfOpen());
    SK_RETURN_IF_ERROR(AwaitLastSave(*options_.comm));
    if (tier_ != nullptr) SK_RETURN_IF_ERROR(tier_->Await());
    AwaitPruning();
    lineage_.BeginResume();
    *history_ = {};
    SK_ASSIGN_OR_RETURN(ResumeResult result,
                        ResumeRun({options_, log_, lineage_, tier_.get()}, state, options));
    trigger->Reset(result.step);
    if (result.source == ResumeSource::kFresh) {
      log_.Log("starting afresh: " + Quoted(folder_.root().path()) + " has no checkpoint");
    } else {
      log_.Log(absl::StrCat(result.source == ResumeSource::kRun ? "resumed" : "starting",
                            " at step ", result.step, " from ",
                            result.local ? "the local tier, " : "", Quoted(result.path), ": ",
                            Describe(result.report.timing)));
      log_.Trace(options_.comm, absl::StrCat("load step ", result.step), result.report.timing);
      if (options_.background && !IsMapped())
        PrepareSnapshot(*options_.comm, options_.snapshot_memory);
    }
    Notify("on_load_end", options_.callbacks.on_load_end, result);
    return result;
  }

  absl::StatusOr<Due> IsDue(int64_t step) {
    SK_ASSIGN_OR_RETURN(SaveTrigger* const trigger, IfOpen());
    SK_ASSIGN_OR_RETURN(const Due due, trigger->Check(step, options_.comm, options_.run));
    is_preempted_ |= due == Due::kSignal;
    return due;
  }

  absl::StatusOr<SaveHandle> Save(const State& state, const Label& label, bool pinned,
                                  bool exported) {
    SK_ASSIGN_OR_RETURN(SaveTrigger* const trigger, IfOpen());
    exported |= options_.export_every && label.step % *options_.export_every == 0;
    SK_ASSIGN_OR_RETURN(SaveCall call,
                        SaveCall::Begin({.replica_check = options_.replica_check,
                                         .fail_on_differing = options_.fail_on_differing,
                                         .max_file_size = options_.max_file_size,
                                         .deferred = options_.deferred,
                                         .snapshot_memory = options_.snapshot_memory,
                                         .device_memory = options_.device_memory,
                                         .comm = options_.comm,
                                         .run = log_.run()},
                                        DestinationOf({label, pinned}), &unsettled_));
    if (IsIncremental()) call.history = history_;
    if (tier_ != nullptr) call.local = tier_->TargetFor(label, pinned, exported);
    call.terms = {{"whether it is exported", absl::StrCat(exported)}};
    State whole;
    call.local_error.Update(Guarded([&] { return Compose(state, label, whole); }));
    auto epilogue = [this, label, exported, is_urgent = std::exchange(is_preempted_, false)](
                        const std::shared_ptr<Communicator>& comm,
                        const absl::StatusOr<SaveReport>& result) {
      Conclude(label, comm, result);
      if (!result.ok()) return absl::OkStatus();
      absl::Status status;
      if (!result->local && comm->rank() == 0) StartPruning();
      if (!result->local && exported) status = exports_.Export(label.step, result->path, comm);
      if (tier_ != nullptr) status.Update(tier_->Saved(comm, label, is_urgent));
      return status;
    };
    if (options_.background) {
      SK_ASSIGN_OR_RETURN(last_, SaveInBackground(std::move(call), std::move(whole), epilogue));
      trigger->Reset(label.step);
    } else {
      absl::StatusOr<SaveReport> result = SaveNow(std::move(call), whole);
      const absl::Status concluded = epilogue(options_.comm, result);
      if (result.ok()) trigger->Reset(label.step);
      SK_RETURN_IF_ERROR(concluded);
      SK_RETURN_IF_ERROR(result.status());
      last_ = std::make_shared<PendingSave>(nullptr);
      last_->End({std::move(result)});
    }
    Notify("on_save_returned", options_.callbacks.on_save_returned, label);
    return SaveHandle(last_);
  }

  void WaitStaged() {
    if (last_ != nullptr) SaveHandle(last_).WaitStaged();
  }

  absl::Status Wait() {
    if (last_ != nullptr) SK_RETURN_IF_ERROR(last_->Await(PendingSave::Stage::kDone));
    if (tier_ != nullptr) SK_RETURN_IF_ERROR(tier_->Await());
    AwaitPruning();
    absl::Status status = last_ == nullptr ? absl::OkStatus() : last_->TakeUntoldFailure();
    if (tier_ != nullptr) status.Update(tier_->TakeFailure());
    return status;
  }

  absl::Status Close(bool in_order) {
    DisownTierIfForked();
    if (!trigger_ && (!in_order || unsaved_.ok())) return absl::OkStatus();
    // After a timeout, the ranks cannot try again.
    if (absl::IsDeadlineExceeded(unsaved_)) return unsaved_;
    absl::Status status = Wait();
    // After an interrupted wait, the save's thread may still be using the tier.
    if (tier_ != nullptr && (last_ == nullptr || last_->HasReached(PendingSave::Stage::kDone))) {
      const bool is_rank_lost = last_ != nullptr && absl::IsDeadlineExceeded(last_->failure());
      const absl::Status closed = tier_->Close(in_order && !is_rank_lost);
      if (in_order) status.Update(closed);
      if (in_order) unsaved_ = closed;
      AwaitPruning();
    }
    status.Update(FreeSnapshot(*options_.comm));
    trigger_.reset();
    return status;
  }

  absl::StatusOr<std::vector<CheckpointInfo>> Checkpoints() {
    SK_ASSIGN_OR_RETURN(std::vector<CheckpointInfo> all, folder_.ListIfThere());
    // A folder that the tier cannot use has no checkpoints.
    if (tier_ != nullptr && tier_->folder().List().ok())
      SK_RETURN_IF_ERROR(AddLocalCheckpoints(folder_.root(), tier_->folder(), all));
    return all;
  }

  absl::Status Pin(int64_t step, bool pinned) {
    SK_RETURN_IF_ERROR(AwaitLastSave(*options_.comm));
    if (tier_ != nullptr) SK_RETURN_IF_ERROR(pinned ? tier_->Secure(step) : tier_->Await());
    const auto pin = [&]() -> absl::Status {
      AwaitPruning();
      SK_ASSIGN_OR_RETURN(std::vector<CheckpointInfo> all, folder_.ListIfThere());
      std::erase_if(all, [&](const CheckpointInfo& info) {
        return info.condition != Condition::kCommitted || info.label.step != step;
      });
      if (all.empty()) {
        return absl::NotFoundError(absl::StrCat("the run ", Quoted(folder_.root().path()),
                                                " has no checkpoint of step ", step));
      }
      for (const CheckpointInfo& info : std::span(all).last(pinned ? 1 : all.size())) {
        SK_RETURN_IF_ERROR(folder_.SetPinned(info.name, pinned));
        lineage_.NotePin(info.name, pinned);
      }
      return absl::OkStatus();
    };
    return Operation::Run(options_.comm, log_.run(), [&](Operation& operation) {
      SK_RETURN_IF_ERROR(operation.Agree(
          "Pin", {{"the step", absl::StrCat(step)}, {"`pinned`", absl::StrCat(pinned)}}));
      return operation.OnRank0(pin);
    });
  }

 private:
  absl::Status OpenTier(Operation& operation, const Location& local,
                        const NamedValues& export_terms) {
    const uint64_t export_rules =
        Checksum(absl::StrJoin(export_terms, "\n", absl::PairFormatter("=")));
    const auto make_call = [this](const RunRecord& record, bool pinned) {
      SaveCall call{{.max_file_size = options_.max_file_size},
                    DestinationOf({.label = record.label, .pinned = pinned, .promoted = record}),
                    Timeline("wait")};
      if (IsIncremental()) call.history = history_;
      return call;
    };
    const auto on_promoted = [this](const Label& label, bool exported, const SaveReport& report,
                                    const std::shared_ptr<Communicator>& comm) {
      log_.Log(absl::StrCat("copied step ", label.step, " from the local tier to ",
                            Quoted(report.path), ": ", Describe(report.timing)));
      // The export comes first, because retention may reject a late copy at once.
      absl::Status status =
          exported ? exports_.Export(label.step, report.path, comm) : absl::OkStatus();
      if (comm->rank() == 0) StartPruning();
      return status;
    };
    SK_ASSIGN_OR_RETURN(tier_,
                        LocalTier::Open(operation, local,
                                        {options_, log_.run(), lineage_, export_rules, make_call,
                                         [this] { AwaitPruning(); }, on_promoted}));
    log_.Log(tier_->Describe());
    return absl::OkStatus();
  }

  // A forked child must not use its parent's connections, and has none of the tier's threads to
  // join.
  void DisownTierIfForked() {
    if (process_ != ::getpid()) std::ignore = tier_.release();
  }

  // Returns whether saves take their snapshots in the local tier's files.
  bool IsMapped() const {
    return options_.local && options_.local->store().CanMap(options_.local->path());
  }

  bool IsIncremental() const { return options_.incremental && folder_.root().store().CanShare(); }

  std::unique_ptr<Destination> DestinationOf(RunEntry entry) {
    if (IsIncremental()) entry.sharing = options_.retention;
    return InRun(lineage_, *spelling_, std::move(entry));
  }

  // Returns the trigger, or an error if the Checkpointer is closed.
  absl::StatusOr<SaveTrigger*> IfOpen() {
    if (!trigger_) return absl::InvalidArgumentError("the Checkpointer is closed");
    return &*trigger_;
  }

  template <typename Callback, typename... Arguments>
  void Notify(const char* name, const Callback& callback, const Arguments&... arguments) {
    if (callback) log_.Notify(name, [&] { callback(arguments...); });
  }

  // Calls the callbacks that precede a save, and sets `whole` to `state` with the callbacks' extras
  // and the assets added.
  absl::Status Compose(const State& state, const Label& label, State& whole) const {
    const Callbacks& callbacks = options_.callbacks;
    if (callbacks.on_save_start) {
      SK_RETURN_IF_ERROR(Within("`on_save_start`", AsUserError(callbacks.on_save_start(label))));
    }
    whole = state;
    Map extras;
    if (callbacks.on_state_captured) {
      SK_RETURN_IF_ERROR(Within("`on_state_captured`",
                                AsUserError(callbacks.on_state_captured(label, whole, extras))));
    }
    SK_RETURN_IF_ERROR(AddPart(kExtrasKey, std::move(extras), whole));
    Map assets;
    for (const auto& [name, contents] : options_.assets) {
      if (options_.comm->rank() == 0) assets[name] = Bytes{contents};
    }
    return AddPart(kAssetsKey, std::move(assets), whole);
  }

  // Logs and traces a save that has ended, and calls `on_committed` or `on_failed`. Runs on the
  // thread that the save ended on.
  void Conclude(const Label& label, const std::shared_ptr<Communicator>& comm,
                const absl::StatusOr<SaveReport>& result) {
    if (!result.ok()) {
      return Notify("on_failed", options_.callbacks.on_failed, label, result.status());
    }
    log_.Log(absl::StrFormat("saved step %d %sas %s: %s, blocking for %.3f s", label.step,
                             result->local ? "in the local tier, " : "", Quoted(result->path),
                             Describe(result->timing), result->timing.blocked_seconds));
    const std::string& metric = options_.retention.metric;
    if (!metric.empty() && !label.metrics.empty() && !label.metrics.contains(metric)) {
      log_.Warn(absl::StrCat("step ", label.step, " has metrics, but not ", Quoted(metric),
                             ", by which the best are kept. While no checkpoint has it, all stay"));
    }
    log_.Trace(comm, absl::StrCat("save step ", label.step), result->timing);
    Notify("on_committed", options_.callbacks.on_committed, label, *result);
  }

  // Removes the checkpoints that the retention rules do not keep. The work runs on a thread of its
  // own, after any earlier pruning, so that a slow removal does not hold up the next save.
  void StartPruning() {
    const auto pruning = std::make_shared<PendingSave>(nullptr);
    pruning->Start([this, before = pruning_.Get()] {
      if (before != nullptr) before->Await(PendingSave::Stage::kDone).IgnoreError();
      std::vector<CheckpointInfo> removed;
      const absl::Status pruned =
          Guarded([&] { return lineage_.Prune(options_.retention, removed); });
      if (!pruned.ok())
        log_.Warn(absl::StrCat("old checkpoints were left behind: ", pruned.message()));
      for (const CheckpointInfo& info : removed) {
        log_.Log("removed " + Quoted((folder_.root() / info.name).path()));
      }
      return PendingSave::Ending{SaveReport()};
    });
    pruning_.Set(pruning);
  }

  void AwaitPruning() {
    if (const auto pruning = pruning_.Get())
      pruning->Await(PendingSave::Stage::kDone).IgnoreError();
  }

  const CheckpointerOptions options_;
  RunLog log_{options_};
  // The run's path as it was given, on which the ranks must agree. `folder_` has the path with its
  // links followed, once, which may differ between machines.
  const absl::StatusOr<std::string> spelling_;
  RunFolder folder_;
  Lineage lineage_{folder_, options_.start_over};
  RunExports exports_{options_.export_rules, log_, lineage_};
  std::shared_ptr<SaveHistory> history_ = std::make_shared<SaveHistory>();
  // The trigger of IsDue. Empty once the Checkpointer is closed.
  std::optional<SaveTrigger> trigger_;
  // The save of the last SaveHandle that Save returned, or null.
  std::shared_ptr<PendingSave> last_;
  // The last background save, until the next save has asked for its outcome.
  SharedSlot<PendingSave> unsettled_;
  // The latest pruning, or null. Set on rank 0 only.
  SharedSlot<PendingSave> pruning_;
  // Whether IsDue has reported a signal since the last save.
  bool is_preempted_ = false;
  // Null without the option `local`.
  std::unique_ptr<LocalTier> tier_;
  // Why Close has failed to copy from the tier, for another Close to try again.
  absl::Status unsaved_;
  const pid_t process_ = ::getpid();
};

absl::StatusOr<Checkpointer> Checkpointer::Open(const Location& root, CheckpointerOptions options) {
  return GuardedOr<Checkpointer>([&]() -> absl::StatusOr<Checkpointer> {
    SK_ASSIGN_OR_RETURN(options.comm, OrDefault(options.comm));
    if (!options.trace_file.empty()) options.trace_file = Location(options.trace_file).path();
    auto impl = std::make_unique<Impl>(root, std::move(options));
    SK_RETURN_IF_ERROR(impl->Open());
    return Checkpointer(std::move(impl));
  });
}

Checkpointer::Checkpointer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Checkpointer::Checkpointer(Checkpointer&& other) noexcept = default;
Checkpointer& Checkpointer::operator=(Checkpointer&& other) noexcept = default;
Checkpointer::~Checkpointer() = default;

absl::StatusOr<ResumeResult> Checkpointer::Resume(State& state, const ResumeOptions& options) {
  return GuardedOr<ResumeResult>([&] { return impl_->Resume(state, options); });
}

absl::StatusOr<Due> Checkpointer::IsDue(int64_t step) { return impl_->IsDue(step); }

absl::StatusOr<SaveHandle> Checkpointer::Save(const State& state, int64_t step,
                                              SaveDetails details) {
  return GuardedOr<SaveHandle>([&] {
    return impl_->Save(state,
                       {step, details.epoch, std::move(details.tag), std::move(details.metrics)},
                       details.pinned, details.exported);
  });
}

void Checkpointer::WaitStaged() { impl_->WaitStaged(); }
absl::Status Checkpointer::Wait() { return impl_->Wait(); }
absl::Status Checkpointer::Close() {
  return Guarded([&] { return impl_->Close(true); });
}
absl::Status Checkpointer::CloseAfterError() {
  return Guarded([&] { return impl_->Close(false); });
}

absl::StatusOr<std::vector<CheckpointInfo>> Checkpointer::Checkpoints() {
  return impl_->Checkpoints();
}

absl::StatusOr<std::vector<int64_t>> Checkpointer::Steps() {
  SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, Checkpoints());
  std::set<int64_t> steps;
  for (const CheckpointInfo& info : all) {
    if (info.condition == Condition::kCommitted) steps.insert(info.label.step);
  }
  return std::vector(steps.begin(), steps.end());
}

absl::Status Checkpointer::Pin(int64_t step, bool pinned) { return impl_->Pin(step, pinned); }

}  // namespace shardkeep
