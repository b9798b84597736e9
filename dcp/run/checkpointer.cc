// Implements the Checkpointer of dcp/checkpointer.h, which training loops and the Python binding
// call. It joins the saves of dcp/save/, the resume of this folder and the run folders of
// storage/run/.
#include "shardkeep/dcp/checkpointer.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/comm/interrupt.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/export/selection.h"
#include "shardkeep/dcp/run/resume.h"
#include "shardkeep/dcp/run/save_trigger.h"
#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/dcp/save/save.h"
#include "shardkeep/storage/assets.h"
#include "shardkeep/storage/destinations/export_destination.h"
#include "shardkeep/storage/destinations/run_destination.h"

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

absl::Status AddPart(const char* key, Map part, State& whole);

// Wraps a stateful object that is the whole state, so that it is saved with one more top-level key
// beside its own.
class ObjectWithPart final : public Stateful {
 public:
  ObjectWithPart(State::Object object, const char* key, Map part)
      : object_(std::move(object)), key_(key), part_(std::move(part)) {}

  absl::StatusOr<State> Capture() override {
    SK_ASSIGN_OR_RETURN(State state, object_->Capture());
    SK_RETURN_IF_ERROR(AddPart(key_, part_, state));
    return state;
  }
  absl::Status Restore(State loaded) override { return object_->Restore(std::move(loaded)); }
  absl::StatusOr<Remarks> Remark() override { return object_->Remark(); }
  std::vector<State::Tensor> SteppedParameters() override { return object_->SteppedParameters(); }

 private:
  State::Object object_;
  const char* key_;
  Map part_;
};

// Adds `part` to the state `whole` under the top-level `key`, unless `part` is empty. Returns an
// error if the state has that key already.
absl::Status AddPart(const char* key, Map part, State& whole) {
  if (part.empty()) return absl::OkStatus();
  if (const auto* object = whole.As<State::Object>(); object != nullptr && *object != nullptr) {
    whole = std::make_shared<ObjectWithPart>(*object, key, std::move(part));
    return absl::OkStatus();
  }
  // A state that is neither an object nor a map is left for the save to refuse.
  if (whole.As<Map>() == nullptr) return absl::OkStatus();
  if (whole.Find({key}) != nullptr) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the state has the key ", Quoted(std::string(key)),
        ", under which the Checkpointer saves its assets or a callback's extras. Rename that key"));
  }
  whole[key] = std::move(part);
  return absl::OkStatus();
}

}  // namespace

class Checkpointer::Impl {
 public:
  Impl(const Location& root, CheckpointerOptions options)
      : options_(std::move(options)), spelling_(root.Spelling()), folder_(root.Resolved()) {
    export_options_.format = export_options_.format.value_or(Format::kHuggingFace);
    export_options_.overwrite = true;
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  // Waits for the last save and the pruning, whose threads refer to this object.
  ~Impl() {
    const InterruptScope none(nullptr);
    if (last_ != nullptr) last_->Await(PendingSave::Stage::kDone).IgnoreError();
    AwaitPruning();
  }

  absl::Status Open() {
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
      SK_RETURN_IF_ERROR(CheckForConversion(export_options_));
      SK_ASSIGN_OR_RETURN(const ExportRules rules,
                          ExportRules::Of(export_options_, ExportPath(0), Format::kHuggingFace));
      SK_RETURN_IF_ERROR(operation.Agree("Checkpointer::Open", rules.terms));
      SK_ASSIGN_OR_RETURN(trigger_, SaveTrigger::Make(options_.when));
      const When& when = options_.when;
      SK_RETURN_IF_ERROR(operation.Agree(
          "Checkpointer::Open",
          {{"the run folder", *spelling_},
           {"`start_over`", absl::StrCat(options_.start_over)},
           {"`incremental`", absl::StrCat(options_.incremental)},
           {"`background`", absl::StrCat(options_.background)},
           {"whether there is a trace", absl::StrCat(!options_.trace_file.empty())},
           {"`when`", absl::StrFormat("%d steps, %g s, %d signals, checked each %d",
                                      when.every_steps.value_or(0), when.every_seconds.value_or(0),
                                      when.signals.size(), when.check_steps)}}));
      return operation.OnRank0([&] {
        SK_RETURN_IF_ERROR(CheckIsRunFolder(folder_.root()));
        return log_.OpenTrace();
      });
    });
  }

  absl::StatusOr<ResumeResult> Resume(State& state, const ResumeOptions& options) {
    SK_ASSIGN_OR_RETURN(SaveTrigger* const trigger, IfOpen());
    SK_RETURN_IF_ERROR(AwaitLastSave(*options_.comm));
    AwaitPruning();
    lineage_.BeginResume();
    *history_ = {};
    SK_ASSIGN_OR_RETURN(ResumeResult result, ResumeRun({options_, log_, lineage_}, state, options));
    trigger->Reset(result.step);
    if (result.source == ResumeSource::kFresh) {
      log_.Log("starting afresh: " + Quoted(folder_.root().path()) + " has no checkpoint");
    } else {
      log_.Log(absl::StrCat(result.source == ResumeSource::kRun ? "resumed" : "starting",
                            " at step ", result.step, " from ", Quoted(result.path), ": ",
                            Describe(result.report.timing)));
      log_.Trace(options_.comm, absl::StrCat("load step ", result.step), result.report.timing);
      if (options_.background) PrepareSnapshot(*options_.comm, options_.snapshot_memory);
    }
    Notify("on_load_end", options_.callbacks.on_load_end, result);
    return result;
  }

  absl::StatusOr<Due> IsDue(int64_t step) {
    SK_ASSIGN_OR_RETURN(SaveTrigger* const trigger, IfOpen());
    return trigger->Check(step, options_.comm, options_.run);
  }

  absl::StatusOr<SaveHandle> Save(const State& state, const Label& label, bool pinned,
                                  bool exported) {
    SK_ASSIGN_OR_RETURN(SaveTrigger* const trigger, IfOpen());
    exported |= options_.export_every && label.step % *options_.export_every == 0;
    std::optional<Retention> sharing;
    if (options_.incremental && folder_.root().store().CanShare()) sharing = options_.retention;
    SK_ASSIGN_OR_RETURN(
        SaveCall call,
        SaveCall::Begin({.replica_check = options_.replica_check,
                         .fail_on_differing = options_.fail_on_differing,
                         .max_file_size = options_.max_file_size,
                         .deferred = options_.deferred,
                         .snapshot_memory = options_.snapshot_memory,
                         .device_memory = options_.device_memory,
                         .comm = options_.comm,
                         .run = log_.run()},
                        InRun(lineage_, *spelling_, label, pinned, sharing), &unsettled_));
    if (sharing) call.history = history_;
    call.terms = {{"whether it is exported", absl::StrCat(exported)}};
    State whole;
    call.local_error.Update(Guarded([&] { return Compose(state, label, whole); }));
    auto epilogue = [this, label, exported](const std::shared_ptr<Communicator>& comm,
                                            const absl::StatusOr<SaveReport>& result) {
      Conclude(label, comm, result);
      return result.ok() && exported ? ExportSaved(label.step, result->path, comm)
                                     : absl::OkStatus();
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
    AwaitPruning();
    return last_ == nullptr ? absl::OkStatus() : last_->TakeUntoldFailure();
  }

  absl::Status Close() {
    if (!trigger_) return absl::OkStatus();
    absl::Status status = Wait();
    status.Update(FreeSnapshot(*options_.comm));
    trigger_.reset();
    return status;
  }

  RunFolder& folder() { return folder_; }

  absl::Status Pin(int64_t step, bool pinned) {
    SK_RETURN_IF_ERROR(AwaitLastSave(*options_.comm));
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

  // Returns the name for the export of `step`. If the run has checkpoints from that step on that
  // this job does not replace, an existing export may be theirs and must stay. The name then gets
  // the first free suffix, such as "-2".
  absl::StatusOr<std::string> ExportName(int64_t step) const {
    for (int number = 1;; ++number) {
      const Location path = ExportPath(step, number > 1 ? absl::StrCat("-", number) : "");
      const absl::Status found = lineage_.HasUnrelatedFrom(step)
                                     ? path.store().Stat(path.path()).status()
                                     : absl::NotFoundError("");
      SK_RETURN_IF_ERROR(IgnoreAbsence(found));
      if (!found.ok()) return path.Name();
    }
  }

  Location ExportPath(int64_t step, const std::string& suffix = "") const {
    const char* extension = export_options_.format == Format::kSafetensors ? ".safetensors"
                            : export_options_.format == Format::kTorch     ? ".pt"
                                                                           : "";
    return folder_.root() / absl::StrFormat("export-%09d%s%s", step, suffix, extension);
  }

  // Collective. Exports the checkpoint of `step` that was just saved at `path`. That checkpoint is
  // the run's newest, and so is not pruned meanwhile.
  absl::Status ExportSaved(int64_t step, const std::string& path,
                           const std::shared_ptr<Communicator>& comm) {
    ExportOptions options = export_options_;
    options.comm = comm;
    options.run = log_.run();
    const auto choose_name = [&](Operation& operation) {
      return operation.Announce<std::string>([&] { return ExportName(step); });
    };
    SK_ASSIGN_OR_RETURN(const std::string name,
                        Operation::RunWithResult<std::string>(comm, options.run, choose_name));
    const absl::StatusOr<SaveReport> report =
        Convert(folder_.root().At(path), folder_.root() / name, options);
    if (report.ok()) {
      log_.Log(absl::StrCat("exported step ", step, " as ", Quoted(report->path), ": ",
                            Describe(report->timing)));
    }
    // A step may be saved twice, which must not end the run.
    if (HasTag(report.status(), kCannotSwapTag)) {
      log_.Warn(
          absl::StrCat("the earlier export of step ", step, " stays: ", report.status().message()));
      return absl::OkStatus();
    }
    return Within(absl::StrCat("step ", step, " is saved, but its export failed"), report.status());
  }

  // Logs and traces a save that has ended, calls `on_committed` or `on_failed`, and starts the
  // pruning after a success. Runs on the thread that the save ended on.
  void Conclude(const Label& label, const std::shared_ptr<Communicator>& comm,
                const absl::StatusOr<SaveReport>& result) {
    if (!result.ok()) {
      return Notify("on_failed", options_.callbacks.on_failed, label, result.status());
    }
    log_.Log(absl::StrFormat("saved step %d as %s: %s, blocking for %.3f s", label.step,
                             Quoted(result->path), Describe(result->timing),
                             result->timing.blocked_seconds));
    const std::string& metric = options_.retention.metric;
    if (!metric.empty() && !label.metrics.empty() && !label.metrics.contains(metric)) {
      log_.Warn(absl::StrCat("step ", label.step, " has metrics, but not ", Quoted(metric),
                             ", by which the best are kept. While no checkpoint has it, all stay"));
    }
    log_.Trace(comm, absl::StrCat("save step ", label.step), result->timing);
    Notify("on_committed", options_.callbacks.on_committed, label, *result);
    if (comm->rank() == 0) StartPruning();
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
  ExportOptions export_options_ = options_.export_rules;
  RunLog log_{options_};
  // The run's path as it was given, on which the ranks must agree. `folder_` has the path with its
  // links followed, once, which may differ between machines.
  const absl::StatusOr<std::string> spelling_;
  RunFolder folder_;
  Lineage lineage_{folder_, options_.start_over};
  std::shared_ptr<SaveHistory> history_ = std::make_shared<SaveHistory>();
  // The trigger of IsDue. Empty once the Checkpointer is closed.
  std::optional<SaveTrigger> trigger_;
  // The save of the last SaveHandle that Save returned, or null.
  std::shared_ptr<PendingSave> last_;
  // The last background save, until the next save has asked for its outcome.
  SharedSlot<PendingSave> unsettled_;
  // The latest pruning, or null. Set on rank 0 only.
  SharedSlot<PendingSave> pruning_;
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
absl::Status Checkpointer::Close() { return impl_->Close(); }

absl::StatusOr<std::vector<CheckpointInfo>> Checkpointer::Checkpoints() {
  return impl_->folder().ListIfThere();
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
