// Implements background saves: SaveAsync and FinishSaves of dcp/async.h, and SaveInBackground,
// which the Checkpointer calls too. The caller's thread captures the state. One operation on a
// thread of its own does all the rest, and lets the call return as early as it can.
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/comm/interrupt.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/comm/sockets/sockets.h"
#include "shardkeep/dcp/save/deferred_copy.h"
#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/dcp/save/save.h"
#include "shardkeep/dcp/save/staging.h"

namespace shardkeep {

// The communicator of sockets that one background save leaves in the Session for the next.
struct Background {
  std::shared_ptr<Communicator> comm;
  // The process that made this object. A forked child must make its own, since it has no right to
  // the sockets.
  pid_t process = ::getpid();
};

namespace {

using Stage = PendingSave::Stage;

// Returns whether the call may return before the ranks have planned the save.
bool ReturnsEarly(const SaveOptions& options) {
  return options.deferred || options.device_memory.has_value();
}

// Keeps the caller's tensors alive for as long as they are needed.
struct HeldState {
  State state;
  std::optional<CapturedState> captured;
  std::optional<DeferredCopy> deferred;
};

absl::Status Capture(const SaveOptions& options, SnapshotMemory& memory, HeldState& held) {
  SK_ASSIGN_OR_RETURN(CapturedState captured,
                      CapturedState::Take(held.state, options.comm->rank(), options.comm->size()));
  CapturedState& kept = held.captured.emplace(std::move(captured));
  if (ReturnsEarly(options)) {
    SK_ASSIGN_OR_RETURN(held.deferred, DeferredCopy::Make(kept, options, memory.on_gpus()));
  }
  return absl::OkStatus();
}

// Returns the communicator's Background. The first call is collective, and connects the sockets.
absl::StatusOr<std::shared_ptr<Background>> BackgroundOf(const SaveOptions& options) {
  Session& session = options.comm->session();
  if (auto known = session.background.Get(); known && known->process == ::getpid()) return known;
  auto background = std::make_shared<Background>();
  SK_RETURN_IF_ERROR(Operation::Run(options.comm, options.run, [&](Operation& operation) {
    SK_RETURN_IF_ERROR(operation.Agree("SaveAsync", {}));
    SK_ASSIGN_OR_RETURN(background->comm, ConnectSockets(operation));
    return absl::OkStatus();
  }));
  session.background.Set(background);
  return background;
}

// One background save, from the plan to the commit. Its functions all run on the background thread.
class BackgroundSave {
 public:
  BackgroundSave(SaveCall call, std::shared_ptr<HeldState> held,
                 std::shared_ptr<Background> background, std::shared_ptr<SnapshotMemory> memory,
                 PendingSave& pending, Epilogue epilogue)
      : call_(std::move(call)),
        held_(std::move(held)),
        background_(std::move(background)),
        memory_(std::move(memory)),
        pending_(pending),
        epilogue_(std::move(epilogue)) {}

  PendingSave::Ending Run() {
    if (pending_.HasReached(Stage::kReleased)) Reach(Stage::kReleased);
    // An interrupt of the caller ends the save only until the ranks have planned it. After that,
    // the interrupted caller waits for the copy, and the save goes on.
    const InterruptScope scope([&] { return !planned_ && pending_.interrupted(); });
    const absl::Status status =
        Operation::Run(background_->comm, call_.options.run,
                       [&](Operation& operation) { return Save(operation); });
    if (held_ != nullptr && held_->deferred) held_->deferred->DropHashes();
    call_.timeline.Finish(report_.timing);
    PendingSave::Ending ending{report_, !status.ok() && !planned_ && !ReturnsEarly(call_.options)};
    if (!status.ok()) ending.result = status;
    if (!ending.told) Reach(Stage::kStaged);
    if (!status.ok() && !ending.told && background_->comm->rank() == 0) {
      // Warn at once, because the caller may not ask for the result for a long time.
      Warn(call_.options.run, absl::StrCat("a save in the background failed: ", status.message()));
    }
    const absl::Status after =
        epilogue_ ? epilogue_(background_->comm, ending.result) : absl::OkStatus();
    if (!after.ok()) ending.result = after;
    return ending;
  }

 private:
  void Reach(Stage stage) {
    call_.timeline.Unblock();
    pending_.Reach(stage);
    if (!std::exchange(yielded_, true)) YieldToTraining();
    if (stage == Stage::kStaged) held_ = nullptr;
  }

  // Lets go of the caller's tensors, which have all been copied.
  absl::Status EndStaging(Operation& operation) {
    if (held_ == nullptr) return absl::OkStatus();
    if (DeferredCopy* deferred = held_->deferred ? &*held_->deferred : nullptr) {
      SK_RETURN_IF_ERROR(operation.Work([&] { return deferred->CheckOnGpus(); }));
    }
    Reach(Stage::kStaged);
    return absl::OkStatus();
  }

  absl::Status Save(Operation& operation) {
    SK_RETURN_IF_ERROR(call_.local_error);
    const std::optional<CapturedState>& captured = held_->captured;
    if (!captured) return absl::InternalError("the state was not captured");
    const bool deferred = ReturnsEarly(call_.options);
    SK_ASSIGN_OR_RETURN(
        PlannedSave planned,
        PlannedSave::Make(
            operation,
            deferred ? "a SaveAsync that is deferred, or has `device_memory`" : "SaveAsync", call_,
            *captured, report_));
    planned_ = true;

    // An incremental save looks for unchanged records in the snapshot, so that the caller need not
    // wait for that. If the snapshot has no room for all records, the save looks first.
    const bool is_incremental = planned.IsIncremental(call_);
    const bool looks_first =
        is_incremental &&
        planned.writer->tasks() > call_.options.snapshot_memory.value_or(INT64_MAX) / kBufferSize;
    std::optional<Staging> staging;
    if (!looks_first) SK_RETURN_IF_ERROR(StageRecords(operation, planned, staging));
    const auto write = [&](const std::vector<int64_t>& tasks) {
      if (tasks.empty()) return absl::OkStatus();
      return operation.Work([&] { return planned.writer->Write(tasks); });
    };
    const auto write_all = [&] {
      if (looks_first) {
        SK_RETURN_IF_ERROR(planned.Reuse(operation, call_, planned.output->source));
        SK_RETURN_IF_ERROR(StageRecords(operation, planned, staging));
      }
      SK_RETURN_IF_ERROR(write(staging->urgent().excess));
      Reach(Stage::kReleased);
      SK_RETURN_IF_ERROR(write(staging->deferred().excess));
      SK_RETURN_IF_ERROR(EndStaging(operation));
      if (is_incremental && !looks_first)
        SK_RETURN_IF_ERROR(planned.Reuse(operation, call_, planned.writer->Staged()));
      // A writer that Reuse has made since the snapshot reads all its records from there.
      SK_RETURN_IF_ERROR(looks_first || planned.increment == nullptr
                             ? write(staging->Held())
                             : operation.Work([&] { return planned.writer->WriteAll(); }));
      call_.timeline.Enter("commit");
      // Check for changed tensors as late as possible, unless WaitStaged has checked already: a
      // tensor's version rises only after the operation that changes it.
      return pending_.ConfirmStaged();
    };
    return planned.Finish(operation, call_, write_all, report_);
  }

  // Copies what the snapshot has room for, and lets the caller go on as early as that allows.
  absl::Status StageRecords(Operation& operation, const PlannedSave& planned,
                            std::optional<Staging>& made) {
    call_.timeline.Enter("stage");
    const bool deferred = ReturnsEarly(call_.options);
    const CapturedState::Output& output = *planned.output;
    const auto is_urgent = [&](const Record& record) {
      const Record& original = planned.increment ? planned.increment->OriginalOf(record) : record;
      return !deferred || !output.steady[&original - output.records.data()];
    };
    Staging& staging = made.emplace(*planned.writer, is_urgent, call_.options.snapshot_memory,
                                    output.source.device, *memory_);
    const Staging::Group& first = staging.urgent();
    const Staging::Group& second = staging.deferred();
    const auto copy = [&](const Staging::Group& group) {
      if (group.held.empty()) return absl::OkStatus();
      return operation.Work([&] { return staging.Copy(group, operation.workers()); });
    };
    SK_RETURN_IF_ERROR(copy(first));
    if (first.excess.empty() && deferred) Reach(Stage::kReleased);
    SK_RETURN_IF_ERROR(copy(second));
    if (first.excess.empty() && second.excess.empty()) SK_RETURN_IF_ERROR(EndStaging(operation));
    call_.timeline.Enter("write");
    return absl::OkStatus();
  }

  SaveCall call_;
  std::shared_ptr<HeldState> held_;
  std::shared_ptr<Background> background_;
  std::shared_ptr<SnapshotMemory> memory_;
  PendingSave& pending_;
  Epilogue epilogue_;
  SaveReport report_;
  // Whether the save has been planned. The ranks agree on this flag, and so on whether the call
  // that started the save returns an error.
  bool planned_ = false;
  // Whether the thread has lowered its priority.
  bool yielded_ = false;
};

}  // namespace

absl::StatusOr<std::shared_ptr<PendingSave>> SaveInBackground(SaveCall call, State state,
                                                              Epilogue epilogue) {
  absl::StatusOr<std::shared_ptr<Background>> background = BackgroundOf(call.options);
  if (!background.ok()) {
    if (epilogue) epilogue(call.options.comm, background.status()).IgnoreError();
    return background.status();
  }
  std::shared_ptr<SnapshotMemory> memory = SnapshotMemory::Of(*call.options.comm);
  auto held = std::make_shared<HeldState>(HeldState{std::move(state)});
  if (call.local_error.ok())
    call.local_error = Guarded([&] { return Capture(call.options, *memory, *held); });

  std::function<absl::Status()> check;
  const DeferredCopy* deferred = held->deferred ? &*held->deferred : nullptr;
  if (deferred != nullptr) check = [held, deferred] { return deferred->Check(); };
  auto pending = std::make_shared<PendingSave>(std::move(check));
  if (deferred != nullptr && deferred->complete()) {
    call.timeline.Unblock();
    pending->Reach(deferred->reads_caller() ? Stage::kReleased : Stage::kStaged);
  }
  // The communicator's session holds the save, so the save must not hold the communicator.
  const std::shared_ptr<Communicator> comm = std::move(call.options.comm);
  SharedSlot<PendingSave>& slot = *call.slot;
  pending->Start([save = std::make_shared<BackgroundSave>(
                      std::move(call), std::move(held), *std::move(background), std::move(memory),
                      *pending, std::move(epilogue))] { return save->Run(); });
  comm->session().last_save.Set(pending);
  slot.Set(pending);
  if (!pending->Await(Stage::kReleased).ok()) {
    pending->Interrupt();
    // The caller must not get its tensors back while they are being read.
    const InterruptScope none(nullptr);
    SK_RETURN_IF_ERROR(pending->Await(Stage::kReleased));
  }
  if (pending->failed_in_call()) return pending->TakeResult().status();
  return pending;
}

absl::StatusOr<SaveHandle> SaveAsync(const State& state, const Location& location,
                                     const SaveOptions& options) {
  return GuardedOr<SaveHandle>([&]() -> absl::StatusOr<SaveHandle> {
    SK_ASSIGN_OR_RETURN(SaveCall call, SaveCall::Begin(options, location));
    SK_ASSIGN_OR_RETURN(auto pending, SaveInBackground(std::move(call), state));
    return SaveHandle(std::move(pending));
  });
}

absl::Status FreeSnapshot(Communicator& comm) {
  SK_RETURN_IF_ERROR(AwaitLastSave(comm));
  if (!comm.session().busy.exchange(true)) {
    comm.session().transfers = 0;
    comm.session().ReleaseIdleTransport();
    comm.session().busy = false;
  }
  return SnapshotMemory::Of(comm)->Free();
}

void PrepareSnapshot(Communicator& comm, std::optional<int64_t> limit) {
  const Session& session = comm.session();
  const int64_t most = limit.value_or(INT64_MAX) / kBufferSize * kBufferSize;
  SnapshotMemory::Of(comm)->Prepare(std::clamp<int64_t>(most, 0, session.loaded_share),
                                    session.loaded_device);
}

absl::Status FinishSaves(std::shared_ptr<Communicator> comm) {
  SK_ASSIGN_OR_RETURN(comm, OrDefault(std::move(comm)));
  SK_RETURN_IF_ERROR(FreeSnapshot(*comm));
  // The last save may be a Checkpointer's, whose failure the caller must not miss either.
  for (const auto* slot : {&comm->session().last_plain_save, &comm->session().last_save}) {
    const std::shared_ptr<PendingSave> last = slot->Get();
    if (last != nullptr && !last->is_inherited()) SK_RETURN_IF_ERROR(last->TakeUntoldFailure());
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
