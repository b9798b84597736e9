#include "shardkeep/dcp/load/load.h"

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/exchange/file_supply.h"
#include "shardkeep/dcp/exchange/transport_choice.h"
#include "shardkeep/dcp/load/load_mode.h"
#include "shardkeep/dcp/load/loader.h"
#include "shardkeep/dcp/load/source/open_checkpoints.h"
#include "shardkeep/dcp/pipeline/reader.h"
#include "shardkeep/dcp/pipeline/timeline.h"
#include "shardkeep/storage/native/native_reader.h"
#include "shardkeep/storage/run/held_checkpoints.h"

namespace shardkeep {
namespace {

// Remembers that this process has loaded `checkpoint`, if the checkpoint belongs to a run.
void NoteLoaded(const CheckpointReader& checkpoint) {
  if (const std::optional<RunRecord>& run = checkpoint.summary().run) NoteHeld(*run);
}

// One call of TryLoad. LoadShared or LoadFromRank0 runs again if the checkpoint is replaced while
// it is read.
struct Attempt {
  // Collective. Loads a checkpoint that every rank has open.
  absl::Status LoadShared(Operation& operation, CheckpointReader& checkpoint) {
    timeline.Enter("plan");
    const LoadSource source(checkpoint);
    FileSupply supply = SupplyOf(operation, source, &checkpoint, true);
    Loader loader(operation, source, supply, *backend, options, attempts.modified);
    SK_RETURN_IF_ERROR(Plan(operation, loader, &checkpoint));

    report.mode = no_exchange.empty() ? options.mode : LoadMode::kDirect;
    if (!no_exchange.empty()) report.warnings.push_back(no_exchange);
    ReadPlan reads;
    if (report.mode != LoadMode::kExchange) {
      const auto plan = [&] { return PlanReads(checkpoint, loader.requests()); };
      SK_ASSIGN_OR_RETURN(reads, operation.WorkWithResult(plan));
    }
    if (report.mode == LoadMode::kAuto && operation.size() > 1) {
      SK_ASSIGN_OR_RETURN(report.mode, ChooseMode(operation, loader, checkpoint, reads));
    } else if (report.mode != LoadMode::kExchange) {
      report.mode = LoadMode::kDirect;
      // Either every rank goes on to change its state, or none does.
      SK_RETURN_IF_ERROR(operation.Barrier());
    }
    timeline.Enter("read");
    const bool direct = report.mode == LoadMode::kDirect;
    SK_RETURN_IF_ERROR(direct ? loader.Read(reads) : loader.Receive());
    report.bytes_read = loader.early_bytes() + (direct ? reads.bytes : 0) + supply.bytes_read();
    SK_RETURN_IF_ERROR(ConfirmReads(operation, checkpoint, true));
    return Finish(loader, &checkpoint);
  }

  // Collective. Loads a checkpoint that only rank 0 has open. `checkpoint` is null on the other
  // ranks.
  absl::Status LoadFromRank0(Operation& operation, CheckpointReader* checkpoint) {
    timeline.Enter("plan");
    Subtrees subtrees;
    const Catalog* own = checkpoint == nullptr ? nullptr : &checkpoint->catalog();
    if (checkpoint != nullptr) {
      SK_RETURN_IF_ERROR(operation.Work([&]() -> absl::Status {
        SK_ASSIGN_OR_RETURN(subtrees, ReadSubtrees(*checkpoint, operation.workers()));
        // A damaged per-rank value fails the load only when a rank needs that value. Damage that is
        // due to an overwrite of the checkpoint must restart the load at once.
        absl::Status damage;
        for (const auto& [key, subtree] : subtrees) damage.Update(subtree.status());
        damage = ExplainDamage(*checkpoint, location, damage);
        return absl::IsAborted(damage) ? damage : absl::OkStatus();
      }));
    }
    SK_ASSIGN_OR_RETURN(const Catalog shared, ShareCatalog(operation, own));
    SK_ASSIGN_OR_RETURN(const LoadSource source,
                        LoadSource::Remote(operation, own != nullptr ? *own : shared, subtrees));
    FileSupply supply = SupplyOf(operation, source, checkpoint, false);
    Loader loader(operation, source, supply, *backend, options, attempts.modified);
    SK_RETURN_IF_ERROR(Plan(operation, loader, checkpoint));
    report.mode = LoadMode::kRank0;
    timeline.Enter("read");
    SK_RETURN_IF_ERROR(loader.Receive());
    report.bytes_read = supply.bytes_read();
    if (checkpoint != nullptr) SK_RETURN_IF_ERROR(ConfirmReads(operation, *checkpoint, false));
    return Finish(loader, checkpoint);
  }

  // Collective. Loads a checkpoint of which each rank can read only some files.
  absl::Status LoadSpread(Operation& operation, const SpreadCheckpoint& spread) {
    SK_RETURN_IF_ERROR(operation.Agree("Load", TermsOf(options)));
    std::unique_ptr<CheckpointReader> checkpoint;
    Subtrees subtrees;
    const auto serves = [&](int writer) {
      return (writer < std::ssize(spread.servers) ? spread.servers[writer] : 0) == operation.rank();
    };
    SK_RETURN_IF_ERROR(operation.Work([&]() -> absl::Status {
      SK_ASSIGN_OR_RETURN(checkpoint, OpenNative(spread.folder, spread.index));
      SK_ASSIGN_OR_RETURN(subtrees, ReadSubtrees(*checkpoint, operation.workers(), serves));
      return absl::OkStatus();
    }));
    timeline.Enter("plan");
    SK_ASSIGN_OR_RETURN(const LoadSource source,
                        LoadSource::Remote(operation, checkpoint->catalog(), subtrees));
    FileSupply supply(source.catalog(), checkpoint.get(), false, operation.size(), std::identity());
    supply.SetReaders(spread.readers);
    Loader loader(operation, source, supply, *backend, options, attempts.modified);
    SK_RETURN_IF_ERROR(Plan(operation, loader, checkpoint.get()));
    report.mode = LoadMode::kExchange;
    timeline.Enter("read");
    SK_RETURN_IF_ERROR(loader.Receive());
    report.bytes_read = supply.bytes_read();
    return Finish(loader, checkpoint.get());
  }

  absl::Status Plan(Operation& operation, Loader& loader, CheckpointReader* checkpoint) {
    SK_ASSIGN_OR_RETURN(report, loader.Plan(&state, Quoted(location.path())));
    for (const std::string& tensor : loader.unfilled()) {
      if (!attempts.modified || attempts.never_filled.contains(tensor)) continue;
      return absl::FailedPreconditionError(absl::StrCat(
          Quoted(location.path()), " does not fill ", tensor,
          ", which may hold bytes of a checkpoint that was damaged or replaced while it was read. "
          "Make the state anew, and load again"));
    }
    attempts.never_filled = loader.unfilled();
    if (!attempts.wants_progress || operation.rank() != 0) return absl::OkStatus();
    SK_ASSIGN_OR_RETURN(attempts.progress,
                        operation.WorkWithResult([&] { return ProgressOf(*checkpoint); }));
    return absl::OkStatus();
  }

  absl::Status Finish(Loader& loader, const CheckpointReader* checkpoint) {
    timeline.Enter("apply");
    if (checkpoint != nullptr) {
      if (const std::optional<RunRecord>& run = checkpoint->summary().run)
        report.label = run->label;
    }
    SK_RETURN_IF_ERROR(loader.Finish(report));
    if (checkpoint != nullptr) NoteLoaded(*checkpoint);
    timeline.Finish(report.timing);
    return absl::OkStatus();
  }

  // Returns the supply that serves `checkpoint` in an exchange. An exchange tells all ranks of a
  // failed read at once, so the supply itself must check whether the checkpoint was replaced.
  FileSupply SupplyOf(const Operation& operation, const LoadSource& source,
                      CheckpointReader* checkpoint, bool shared) const {
    return {source.catalog(), checkpoint, shared, operation.size(),
            [this, checkpoint](absl::Status status) {
              return ExplainDamage(*checkpoint, location, std::move(status));
            }};
  }

  State& state;
  const Location& location;
  const LoadOptions& options;
  LoadAttempts& attempts;
  std::unique_ptr<Backend> backend = MakeBackend();
  LoadReport report;
  Timeline timeline{"open"};
  // Whether every rank has the checkpoint open.
  bool is_shared = false;
  // The warning for an exchange that kAuto chose and that could not be set up. Otherwise empty.
  std::string no_exchange;
};

}  // namespace

absl::StatusOr<LoadReport> TryLoad(State& state, const Location& location,
                                   const LoadOptions& options, LoadAttempts& attempts) {
  ReadingCall reading{"Load", {location}, TermsOf(options)};
  reading.terms.emplace_back("`mode`", ToString(options.mode));
  reading.viewers = options.mode == LoadMode::kRank0  ? Viewers::kRank0
                    : options.mode == LoadMode::kAuto ? Viewers::kAllOrRank0
                                                      : Viewers::kAll;
  reading.chosen = attempts.chosen;
  Attempt attempt{state, location, options, attempts};
  const auto load = [&](Operation& operation, Checkpoints& checkpoints) {
    attempt.is_shared = checkpoints.shared;
    return checkpoints.shared ? attempt.LoadShared(operation, *checkpoints[0])
                              : attempt.LoadFromRank0(operation, checkpoints[0].get());
  };
  absl::Status status = reading.Run(options.comm, options.run, load);
  if (HasTag(status, kNoTransportTag) && options.mode == LoadMode::kAuto && attempt.is_shared) {
    attempt.no_exchange =
        absl::StrCat("each rank reads for itself, which is slower: ", status.message());
    status = reading.Run(options.comm, options.run, load);
  }
  SK_RETURN_IF_ERROR(status);
  return std::move(attempt.report);
}

absl::StatusOr<LoadReport> TryLoad(State& state, const SpreadCheckpoint& checkpoint,
                                   const LoadOptions& options, LoadAttempts& attempts) {
  Attempt attempt{state, checkpoint.folder, options, attempts};
  SK_RETURN_IF_ERROR(Operation::Run(options.comm, options.run, [&](Operation& operation) {
    return attempt.LoadSpread(operation, checkpoint);
  }));
  return std::move(attempt.report);
}

absl::StatusOr<LoadReport> Load(State& state, const Location& location,
                                const LoadOptions& options) {
  LoadAttempts attempts;
  absl::StatusOr<LoadReport> report = TryLoad(state, location, options, attempts);
  return report.ok() ? report : LoadResult(report.status(), {}, attempts.modified);
}

absl::StatusOr<State> Read(const Location& location, const ReadOptions& options) {
  const std::unique_ptr<Backend> backend = MakeBackend();
  State state;
  const auto read = [&](Operation& operation, Checkpoints& checkpoints) {
    CheckpointReader& checkpoint = *checkpoints[0];
    const LoadSource source(checkpoint);
    LoadContext context{.source = source,
                        .backend = *backend,
                        .reading = true,
                        .on_differing = options.on_differing};
    if (options.notes != nullptr) *options.notes = checkpoint.catalog().notes;
    const FormatQuirks& quirks = checkpoint.catalog().quirks;
    if (options.keys.empty()) {
      if (!quirks.damaged_part.empty()) return absl::DataLossError(quirks.damaged_part);
      operation.Warn(quirks.left_out);
    }
    SK_RETURN_IF_ERROR(operation.Work([&]() -> absl::Status {
      SK_RETURN_IF_ERROR(GrowWhole(context, options.keys, state));
      SK_ASSIGN_OR_RETURN(const ReadPlan reads, PlanReads(checkpoint, context.plan.requests));
      operation.workers().Expect(reads.bytes);
      SK_RETURN_IF_ERROR(ReadInParallel(checkpoint, reads, operation.workers(), backend.get()));
      return context.plan.DecodeValues();
    }));
    SK_RETURN_IF_ERROR(ConfirmReads(operation, checkpoint, false));
    if (options.keys.empty()) NoteLoaded(checkpoint);
    operation.Warn(context.matches.report.warnings);
    return absl::OkStatus();
  };
  SK_RETURN_IF_ERROR(
      (ReadingCall{"Read", {location}}.Run(Communicator::Single(), options.run, read)));
  return state;
}

}  // namespace shardkeep
