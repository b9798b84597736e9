#include "shardkeep/dcp/save/save.h"

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/dcp/comm/session.h"
#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/dcp/save/save_plan.h"

namespace shardkeep {
namespace {

// Adds to `report` the keys whose copies differ between ranks, and a warning about them.
void ReportDiffering(const SavePlan& plan, SaveReport& report) {
  if (plan.differing.empty()) return;
  for (const Path& path : plan.differing_paths) report.differing.push_back(Dotted(path));
  report.warnings.push_back(DescribeDiffering(plan.differing_paths) +
                            ". Every copy is saved, and the same ranks get their own back");
}

void ReportRefusal(const std::string& refusal, SaveReport& report) {
  report.warnings.push_back("the local tier cannot take this save, which goes to the run folder: " +
                            refusal);
}

// Waits for the last background save, empties `slot`, and returns the error of the save in it if
// this call must report that. The ranks have the same outcome of that save, but may differ in
// whether they have asked for it. If one rank has not, all must fail, or some would start the next
// save without the others.
absl::Status SettleLastSave(const SaveOptions& options, SharedSlot<PendingSave>& slot) {
  SK_RETURN_IF_ERROR(AwaitLastSave(*options.comm));
  const std::shared_ptr<PendingSave> last = slot.Get();
  options.comm->session().last_save.Set(nullptr);
  slot.Set(nullptr);
  if (last == nullptr || last->is_inherited() || last->failure().ok()) return absl::OkStatus();
  const bool untold = !last->TakeUntoldFailure().ok();
  // After a missed deadline a rank may be lost, so the ranks cannot ask each other.
  if (absl::IsDeadlineExceeded(last->failure())) return last->failure();
  const auto agree = [&](Operation& operation) {
    return operation.AgreeOnGreatest("a save after one that failed", {}, untold ? 1 : 0);
  };
  SK_ASSIGN_OR_RETURN(const int64_t any_untold,
                      Operation::RunWithResult<int64_t>(options.comm, options.run, agree));
  return any_untold != 0 ? last->failure() : absl::OkStatus();
}

}  // namespace

absl::StatusOr<SaveCall> SaveCall::Begin(SaveOptions options,
                                         std::unique_ptr<Destination> destination,
                                         SharedSlot<PendingSave>* slot) {
  SaveCall call{std::move(options), std::move(destination), Timeline("wait")};
  SK_ASSIGN_OR_RETURN(call.options.comm, OrDefault(call.options.comm));
  call.slot = slot != nullptr ? slot : &call.options.comm->session().last_plain_save;
  SK_RETURN_IF_ERROR(SettleLastSave(call.options, *call.slot));
  call.timeline.Enter("capture");
  if (call.options.max_file_size < 1) {
    call.local_error = absl::InvalidArgumentError("`max_file_size` must be positive");
  }
  if (call.options.snapshot_memory.value_or(0) < 0) {
    call.local_error = absl::InvalidArgumentError("`snapshot_memory` must not be negative");
  }
  if (call.options.device_memory.value_or(0) < 0) {
    call.local_error = absl::InvalidArgumentError("`device_memory` must not be negative");
  }
  return call;
}

absl::StatusOr<PlannedSave> PlannedSave::Make(Operation& operation, const std::string& name,
                                              SaveCall& call, const CapturedState& captured,
                                              SaveReport& report) {
  call.timeline.Enter("plan");
  const ReplicaRules rules{call.options.replica_check, call.options.fail_on_differing};
  SK_ASSIGN_OR_RETURN(auto terms, call.destination->Terms());
  for (auto& term : rules.Terms()) terms.push_back(std::move(term));
  terms.insert(terms.end(), call.terms.begin(), call.terms.end());
  SK_RETURN_IF_ERROR(operation.Agree(name, terms));

  SK_RETURN_IF_ERROR(AgreeOnPlan(operation, captured, rules, operation.session().save_plan));
  SavePlan& plan = *operation.session().save_plan;
  if (operation.rank() != 0) std::string().swap(plan.encoded);
  ReportDiffering(plan, report);
  auto output = captured.Prepare(plan.writes, plan.leaf_of_entry);
  std::vector<FilePlan> files =
      PlanFiles(operation.rank(), output->records, call.options.max_file_size);

  SK_ASSIGN_OR_RETURN(CommitRounds commit, CommitRounds::Begin(operation, *call.destination));
  PlannedSave planned{std::move(commit),
                      {.catalog = plan.encoded},
                      std::move(output),
                      std::move(files),
                      plan.checksum};
  if (call.local != nullptr) {
    SK_ASSIGN_OR_RETURN(
        const std::string refusal,
        call.local->Begin(operation, planned.commit.save_id(), planned.files, *planned.output));
    planned.is_local = refusal.empty();
    if (!planned.is_local) ReportRefusal(refusal, report);
  }
  planned.writer = planned.is_local
                       ? &call.local->writer()
                       : &planned.commit.WriterOf(planned.files, planned.output->source);
  return planned;
}

absl::Status PlannedSave::Reuse(Operation& operation, const SaveCall& call,
                                const RecordSource& source) {
  const auto make = [&]() -> absl::Status {
    SK_ASSIGN_OR_RETURN(increment, Increment::Make({*output, source, *call.history, commit,
                                                    operation.workers(), operation.rank(),
                                                    call.options.max_file_size, catalog_checksum}));
    return absl::OkStatus();
  };
  SK_RETURN_IF_ERROR(operation.Work(make));
  if (increment != nullptr) writer = &commit.WriterOf(increment->files(), increment->source());
  return absl::OkStatus();
}

absl::Status PlannedSave::WriteAll(Operation& operation, const SaveCall& call,
                                   const RecordSource& source) {
  if (IsIncremental(call)) SK_RETURN_IF_ERROR(Reuse(operation, call, source));
  return operation.Work([&] { return writer->WriteAll(); });
}

absl::Status PlannedSave::Finish(Operation& operation, const SaveCall& call, Operation::Step write,
                                 SaveReport& report) {
  if (is_local) {
    SK_ASSIGN_OR_RETURN(
        const std::string refusal,
        call.local->Finish(operation, index.catalog, catalog_checksum, write, report));
    if (refusal.empty()) return absl::OkStatus();
    if (!call.is_blocking && !writer->IsStaged()) {
      return absl::UnavailableError(
          "the local tier has failed, and `snapshot_memory` had no room for the state: " + refusal);
    }
    ReportRefusal(refusal, report);
    const RecordSource source = call.is_blocking ? output->source : writer->Staged();
    is_local = false;
    writer = &commit.WriterOf(files, source);
    return Finish(operation, call, [&] { return WriteAll(operation, call, source); }, report);
  }
  if (call.local != nullptr) SK_RETURN_IF_ERROR(call.local->GiveWay(operation));
  SK_RETURN_IF_ERROR(commit.Finish(std::move(index), write, report));
  if (call.history != nullptr) {
    call.history->Committed(commit.folder().Name(), {commit.save_id(), commit.Rows()},
                            commit.donors());
  }
  return absl::OkStatus();
}

absl::StatusOr<SaveReport> SaveNow(SaveCall call, const State& state) {
  call.is_blocking = true;
  SaveReport report;
  const auto save = [&](Operation& operation) -> absl::Status {
    SK_RETURN_IF_ERROR(call.local_error);
    SK_ASSIGN_OR_RETURN(const CapturedState captured,
                        CapturedState::Take(state, operation.rank(), operation.size()));
    SK_ASSIGN_OR_RETURN(PlannedSave planned,
                        PlannedSave::Make(operation, "Save", call, captured, report));
    call.timeline.Enter("write");
    const auto write = [&] {
      SK_RETURN_IF_ERROR(planned.WriteAll(operation, call, planned.output->source));
      call.timeline.Enter("commit");
      return absl::OkStatus();
    };
    return planned.Finish(operation, call, write, report);
  };
  SK_RETURN_IF_ERROR(Operation::Run(call.options.comm, call.options.run, save));
  call.timeline.Finish(report.timing);
  return report;
}

absl::StatusOr<SaveReport> Save(const State& state, const Location& location,
                                const SaveOptions& options) {
  return GuardedOr<SaveReport>([&]() -> absl::StatusOr<SaveReport> {
    SK_ASSIGN_OR_RETURN(SaveCall call, SaveCall::Begin(options, location));
    if (options.deferred || options.snapshot_memory || options.device_memory) {
      call.local_error = absl::InvalidArgumentError(
          "`deferred`, `snapshot_memory` and `device_memory` are for SaveAsync");
    }
    return SaveNow(std::move(call), state);
  });
}

}  // namespace shardkeep
