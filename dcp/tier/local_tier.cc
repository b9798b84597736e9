#include "shardkeep/dcp/tier/local_tier.h"

#include <algorithm>
#include <future>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/comm/sockets/sockets.h"
#include "shardkeep/dcp/tier/promotion.h"

namespace shardkeep {
namespace {

// A save ends only when no more than this many checkpoints are on their way to the run folder. Only
// required ones can pile up beyond two.
constexpr size_t kMostOnTheWay = 5;
// How long a rank that is leaving out of order waits for the others.
constexpr std::chrono::seconds kBriefWait(10);

// Returns the label's value of the metric that retention goes by, such that lower is better.
double ScoreOf(const Label& label, const Retention& retention) {
  return (retention.higher_is_better ? -1 : 1) * label.metrics.at(retention.metric);
}

bool IsMultiple(int64_t step, std::optional<int64_t> of) { return of && step % *of == 0; }

}  // namespace

absl::Status LocalTier::Validate(const CheckpointerOptions& options) {
  if (options.durable_every.value_or(1) < 1) {
    return absl::InvalidArgumentError("`durable_every` must be positive");
  }
  if (options.mirrors < 0) return absl::InvalidArgumentError("`mirrors` must not be negative");
  if (!options.local) {
    return options.durable_every ? absl::InvalidArgumentError("`durable_every` needs `local`")
                                 : absl::OkStatus();
  }
  if (options.local->store().HoldsObjects()) {
    return absl::InvalidArgumentError("`local` must be a folder on each node, and not a URL");
  }
  return Within("`local`", options.local->Validate());
}

absl::StatusOr<std::unique_ptr<LocalTier>> LocalTier::Open(Operation& operation,
                                                           const Location& local, Owner owner) {
  SK_ASSIGN_OR_RETURN(const std::string name, operation.Announce<std::string>([&] {
    return TierFolder::NameFor(owner.lineage.run().root());
  }));
  const CheckpointerOptions& options = owner.options;
  std::unique_ptr<LocalTier> tier(new LocalTier({local.Resolved(), name}, std::move(owner)));
  SK_RETURN_IF_ERROR(tier->storage_.Open(operation, *options.comm, options.background));
  SK_ASSIGN_OR_RETURN(tier->comm_, ConnectSockets(operation));
  tier->promoter_ = std::make_unique<Promoter>(tier->comm_, tier->owner_.run,
                                               std::bind_front(&LocalTier::Perform, tier.get()));

  // A job that does not resume must still not hide or remove what the nodes have.
  SK_ASSIGN_OR_RETURN(std::vector<CheckpointInfo> found, tier->Survey(operation));
  std::vector<std::string> names;
  names.reserve(found.size());
  for (const CheckpointInfo& info : found) names.push_back(info.name);
  SK_ASSIGN_OR_RETURN(names, operation.Collect(names));
  tier->storage_.Inherit({names.begin(), names.end()});
  const auto find_owed = [&]() -> absl::StatusOr<std::vector<std::string>> {
    std::vector<std::string> owed;
    if (found.empty()) return owed;
    SK_ASSIGN_OR_RETURN(const RunSurvey survey,
                        RunSurvey::Of(tier->owner_.lineage.run(), RunSurvey::Role::kOwn));
    for (const CheckpointInfo& info : found) {
      if (tier->IsOwed(survey, info)) owed.push_back(info.name);
    }
    return owed;
  };
  SK_ASSIGN_OR_RETURN(tier->left_behind_, operation.Announce<std::vector<std::string>>(find_owed));
  tier->owner_.lineage.SetLocal(std::move(found));
  return tier;
}

std::string LocalTier::Describe() const {
  const Nodes& nodes = storage_.nodes();
  if (!nodes.problem().empty()) return "the local tier cannot be used yet: " + nodes.problem();
  const std::string start = absl::StrCat("the local tier is in ", Quoted(folder().local().path()),
                                         " on ", Counted(nodes.count(), "node"));
  if (storage_.mirrors() == 0) return start + ", without mirrors";
  return absl::StrCat(start, ", with ", Counted(storage_.mirrors(), "mirror"), " of each file");
}

absl::StatusOr<std::vector<CheckpointInfo>> LocalTier::Survey(Operation& operation) {
  Surveyed found;
  SK_RETURN_IF_ERROR(operation.OnRank0([&] {
    found.mark = ReadTierMark(owner_.lineage.run().root()).value_or(TierMark());
    return absl::OkStatus();
  }));
  SK_ASSIGN_OR_RETURN(found.checkpoints, SurveyNodes(operation, folder(), storage_.nodes()));
  surveyed_ = std::make_shared<const Surveyed>(std::move(found));
  return surveyed_->checkpoints;
}

absl::StatusOr<SpreadCheckpoint> LocalTier::Find(Operation& operation, const std::string& name,
                                                 bool check) const {
  SK_ASSIGN_OR_RETURN(const LocalCheckpoint checkpoint,
                      LocalCheckpoint::Open(operation, folder(), storage_.nodes(), name));
  SK_ASSIGN_OR_RETURN(const FileHolders holders, FindHolders(operation, checkpoint, check));
  return SpreadOf(checkpoint, holders, storage_.nodes(), operation.rank());
}

bool LocalTier::IsOwed(const RunSurvey& survey, const CheckpointInfo& local) const {
  const CheckpointInfo* twin = survey.TwinOf(local);
  if (!survey.Admits(local) || (twin != nullptr && twin->condition == Condition::kCommitted))
    return false;
  const CheckpointerOptions& options = owner_.options;
  return local.pinned || local.exported ||
         IsMultiple(local.label.step, options.retention.keep_every) ||
         owner_.lineage.IsAmongBest(local.label, options.retention);
}

absl::StatusOr<std::vector<std::string>> LocalTier::Resumed(const Resumption& resumption) {
  left_behind_ = resumption.unpromoted;
  const auto keep = [&](const std::shared_ptr<const LocalCheckpoint>& checkpoint) {
    const std::string name = checkpoint->folder.Name();
    if (std::ranges::count(left_behind_, name) == 0) left_behind_.push_back(name);
  };
  std::ranges::for_each(promoter_->Checkpoints(), keep);
  // A job may go back only to look at a step, and then close.
  if (resumption.is_by_step && IsLastUnpromoted()) keep(last_);
  std::set<std::string> needed(left_behind_.begin(), left_behind_.end());
  needed.insert(resumption.loaded);
  promoter_->ForgetOwed();
  storage_.Inherit(std::move(needed));
  owner_.lineage.SetLocal({});
  last_ = fallback_ = nullptr;
  promoted_ = 0;
  durable_step_ = resumption.step;
  // A job that only reads, such as an evaluation, must leave the tier of a live trainer alone, and
  // a dead trainer's exports to the trainer's successor.
  std::shared_ptr<FolderLock> claim;
  SK_RETURN_IF_ERROR(Operation::Run(owner_.options.comm, owner_.run, [&](Operation& operation) {
    SK_ASSIGN_OR_RETURN(const bool is_anothers, NeedsOtherRules(operation));
    if (!is_anothers) {
      SK_ASSIGN_OR_RETURN(claim, storage_.Claim(operation));
    }
    return absl::OkStatus();
  }));
  if (claim == nullptr) return std::vector<std::string>();
  if (resumption.takes_over) owned_ = surveyed_;
  return Adopt(owner_.options.comm, resumption.loaded, claim);
}

absl::StatusOr<bool> LocalTier::NeedsOtherRules(Operation& operation) const {
  const auto is_to_export = [&](const CheckpointInfo& info) {
    return info.exported && std::ranges::count(left_behind_, info.name) > 0;
  };
  const auto judge = [&] {
    return surveyed_->mark.export_rules != owner_.export_rules &&
                   std::ranges::any_of(surveyed_->checkpoints, is_to_export)
               ? 1
               : 0;
  };
  SK_ASSIGN_OR_RETURN(const int64_t answer, operation.Announce<int64_t>(judge));
  return answer != 0;
}

absl::StatusOr<std::vector<std::string>> LocalTier::Adopt(
    const std::shared_ptr<Communicator>& comm, const std::string& loaded,
    const std::shared_ptr<FolderLock>& claim) {
  using Names = std::vector<std::string>;
  Names warnings;
  if (left_behind_.empty()) return warnings;
  const auto find_uncopied = [&] {
    Names names = left_behind_;
    // While the run folder cannot be listed, they all count as missing from it.
    const auto survey = RunSurvey::Of(owner_.lineage.run(), RunSurvey::Role::kOwn);
    if (!survey.ok()) return names;
    for (const CheckpointInfo& info : surveyed_->checkpoints) {
      const CheckpointInfo* twin = survey->TwinOf(info);
      if ((twin != nullptr && twin->condition == Condition::kCommitted) ||
          (info.name == loaded && survey->HasCaughtUpWith(info) && !IsOwed(*survey, info)))
        std::erase(names, info.name);
    }
    return names;
  };
  const auto ask = [&](Operation& operation) { return operation.Announce<Names>(find_uncopied); };
  SK_ASSIGN_OR_RETURN(left_behind_, Operation::RunWithResult<Names>(comm, owner_.run, ask));
  for (const std::string& name : std::exchange(left_behind_, {})) {
    const auto open = [&](Operation& operation) -> absl::StatusOr<LocalCheckpoint> {
      SK_ASSIGN_OR_RETURN(LocalCheckpoint checkpoint,
                          LocalCheckpoint::Open(operation, folder(), storage_.nodes(), name));
      SK_RETURN_IF_ERROR(FindHolders(operation, checkpoint, false).status());
      return checkpoint;
    };
    auto opened = Operation::RunWithResult<LocalCheckpoint>(comm, owner_.run, open);
    if (HasTag(opened.status(), kIncompleteTag)) {
      warnings.push_back(absl::StrCat(
          "the checkpoint ", Quoted(name),
          " was on its way to the run folder, and is lost: ", opened.status().message()));
      continue;
    }
    SK_RETURN_IF_ERROR(opened.status());
    const auto checkpoint = std::make_shared<const LocalCheckpoint>(*std::move(opened));
    if (name == loaded) last_ = checkpoint;
    promoter_->Add({.checkpoint = checkpoint, .required = true, .claim = claim});
  }
  return warnings;
}

absl::Status LocalTier::AdoptLate(const std::shared_ptr<Communicator>& comm) {
  SK_ASSIGN_OR_RETURN(const std::vector<std::string> warnings, Adopt(comm, "", nullptr));
  for (const std::string& warning : warnings) {
    if (comm->rank() == 0) Warn(owner_.run, warning);
  }
  return absl::OkStatus();
}

std::unique_ptr<LocalTarget> LocalTier::TargetFor(const Label& label, bool pinned, bool exported) {
  return std::make_unique<LocalSave>(storage_, owner_.lineage, *promoter_, outcome_, label, pinned,
                                     exported);
}

bool LocalTier::IsDue(int64_t step) const {
  const int64_t every = owner_.options.durable_every.value_or(1);
  return step % every == 0 || step / every > durable_step_ / every;
}

absl::Status LocalTier::Saved(const std::shared_ptr<Communicator>& comm, const Label& label,
                              bool is_urgent) {
  const LocalOutcome outcome = std::exchange(outcome_, {});
  if (fallback_ == nullptr) fallback_ = last_;
  last_ = outcome.checkpoint;
  owned_ = surveyed_;
  SK_RETURN_IF_ERROR(AdoptLate(comm));
  const Retention& retention = owner_.options.retention;
  using Numbers = std::vector<int64_t>;
  const auto ask = [&](Operation& operation) {
    return operation.Announce<Numbers>([&] {
      std::vector<RunRecord> coming;
      for (const auto& checkpoint : promoter_->Checkpoints())
        coming.push_back(checkpoint->record());
      return Numbers{promoter_->FirstUntold(),
                     owner_.lineage.IsAmongBest(label, retention, coming) ? 1 : 0,
                     owner_.lineage.HasDiverged() ? 1 : 0};
    });
  };
  SK_ASSIGN_OR_RETURN(const Numbers answer,
                      Operation::RunWithResult<Numbers>(comm, owner_.run, ask));
  const int64_t failed_job = answer.at(0);
  const bool is_among_best = answer.at(1) != 0;

  int64_t awaited_job = 0;
  if (last_ == nullptr) {
    durable_step_ = label.step;
  } else {
    // Until the run folder has a save that follows a rollback, losing the nodes would undo that.
    is_urgent |= outcome.is_exposed || answer.at(2) != 0;
    const bool is_for_good = IsMultiple(label.step, retention.keep_every);
    Promoter::Job job{last_, is_urgent || last_->exported || is_for_good || last_->pinned};
    if (is_among_best) job.score = ScoreOf(last_->record().label, retention);
    if (job.required || job.score || IsDue(label.step)) {
      durable_step_ = label.step;
      const int64_t number = promoter_->Add(std::move(job));
      if (is_urgent) awaited_job = number;
    }
  }

  absl::Status status = promoter_->Tell(failed_job);
  const absl::Status awaited = promoter_->Tell(awaited_job);
  if (awaited.ok() || !outcome.is_exposed) fallback_ = nullptr;
  status.Update(awaited);
  status.Update(promoter_->Await(kMostOnTheWay));
  Tidy(last_ != nullptr && !outcome.is_exposed);
  return status;
}

void LocalTier::Tidy(bool has_room) {
  std::set<std::string> needed;
  for (const auto& checkpoint : promoter_->Checkpoints()) needed.insert(checkpoint->folder.Name());
  for (const LocalCheckpoint* checkpoint : {last_.get(), fallback_.get()}) {
    if (checkpoint != nullptr) needed.insert(checkpoint->folder.Name());
  }
  storage_.Tidy(needed);
  // On a thread of Shardkeep's own, since it may pin memory for a GPU.
  std::async(std::launch::async, [&] {
    has_room ? storage_.files.KeepSpares(folder().path(), last_->files)
             : storage_.files.RemoveFree();
  }).get();
}

absl::Status LocalTier::Perform(const Promoter::Job& job) {
  const LocalCheckpoint& checkpoint = *job.checkpoint;
  const RunRecord& record = checkpoint.record();
  const auto attempt = [&](bool from_any) {
    const auto promote = [&](Operation& operation) -> absl::StatusOr<SaveReport> {
      // Retention may reject a late copy as soon as it commits, before its export has read it.
      if (checkpoint.exported) {
        SK_RETURN_IF_ERROR(operation.OnRank0([&] {
          owner_.await_pruning();
          return absl::OkStatus();
        }));
      }
      return Promote(operation, checkpoint, owner_.make_call(record, checkpoint.pinned), from_any);
    };
    return Operation::RunWithResult<SaveReport>(comm_, owner_.run, promote);
  };
  absl::StatusOr<SaveReport> report = attempt(!checkpoint.is_own);
  if (checkpoint.is_own && absl::IsDataLoss(report.status())) {
    if (comm_->rank() == 0)
      Warn(owner_.run, absl::StrCat(report.status().message(), ". Its mirror is tried"));
    report = attempt(true);
  }
  SK_RETURN_IF_ERROR(report.status());
  promoted_ = std::max(promoted_, record.sequence);

  // Another job that has closed beside this one may have taken the mark away.
  const Location& root = owner_.lineage.run().root();
  if (checkpoint.is_own && comm_->rank() == 0 &&
      absl::IsNotFound(root.store().Stat((root / kTierMarkName).path()).status())) {
    const absl::Status marked = WriteTierMark(root, storage_.MarkOf(record));
    if (!marked.ok()) Warn(owner_.run, std::string(marked.message()));
  }
  const absl::Status after = owner_.on_promoted(record.label, checkpoint.exported, *report, comm_);
  return after.ok() ? after : Tagged(after, kAfterCommitTag);
}

bool LocalTier::IsLastUnpromoted() const {
  return last_ != nullptr && last_->record().sequence > promoted_;
}

absl::Status LocalTier::PromoteLast(std::optional<std::chrono::milliseconds> patience) {
  SK_RETURN_IF_ERROR(Await());
  // The job that succeeds is followed by all that are owed.
  const auto owed = promoter_->Checkpoints();
  if (owed.empty() && !IsLastUnpromoted()) return absl::OkStatus();
  SK_RETURN_IF_ERROR(
      promoter_->Tell(promoter_->Add({.checkpoint = IsLastUnpromoted() ? last_ : owed[0],
                                      .required = true,
                                      .patience = patience})));
  return Await();
}

absl::Status LocalTier::Secure(int64_t step) {
  return last_ != nullptr && last_->record().label.step == step ? PromoteLast(std::nullopt)
                                                                : Await();
}

absl::StatusOr<bool> LocalTier::HasAnotherSaved(Operation& operation,
                                                const Surveyed& before) const {
  SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> now,
                      SurveyNodes(operation, folder(), storage_.nodes()));
  const auto judge = [&]() -> absl::StatusOr<int64_t> {
    const absl::StatusOr<TierMark> mark = ReadTierMark(owner_.lineage.run().root());
    // Without a sound mark, no local checkpoint counts.
    if (absl::IsNotFound(mark.status()) || absl::IsDataLoss(mark.status())) return 0;
    SK_RETURN_IF_ERROR(mark.status());
    const uint64_t job = mark->record.ancestry.job;
    if (job == storage_.marked_job) return 0;
    const auto is_new = [&](const CheckpointInfo& info) {
      return info.ancestry.job == job &&
             std::ranges::count(before.checkpoints, info.name, &CheckpointInfo::name) == 0;
    };
    return job != before.mark.record.ancestry.job || std::ranges::any_of(now, is_new) ? 1 : 0;
  };
  SK_ASSIGN_OR_RETURN(const int64_t answer, operation.Announce<int64_t>(judge));
  return answer != 0;
}

absl::Status LocalTier::RemoveEverything(Operation& operation, const Surveyed& owned) {
  SK_ASSIGN_OR_RETURN(const auto claim, storage_.Claim(operation));
  if (claim == nullptr) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(const bool is_anothers, HasAnotherSaved(operation, owned));
  if (is_anothers) return absl::OkStatus();
  // Without the mark no local file counts, so a crash from here on leaves nothing half valid.
  const Location& root = owner_.lineage.run().root();
  SK_RETURN_IF_ERROR(
      operation.OnRank0([&] { return root.store().Remove((root / kTierMarkName).path()); }));
  const bool can_be_used = folder().path().store().MakePrivate(folder().path().path()).ok();
  SK_RETURN_IF_ERROR(operation.Work([&] {
    if (!can_be_used || !storage_.nodes().IsLeader(operation.rank())) return absl::OkStatus();
    SK_RETURN_IF_ERROR(folder().RemoveAllBut({}));
    return folder().path().store().RemoveFolder(folder().path().path());
  }));
  return operation.Barrier();
}

absl::Status LocalTier::Close(bool in_order) {
  // A resume beside another job has put these copies off.
  if (in_order && storage_.marked_job != 0) SK_RETURN_IF_ERROR(AdoptLate(owner_.options.comm));
  absl::Status promoted =
      PromoteLast(in_order ? std::nullopt : std::optional<std::chrono::milliseconds>(kBriefWait));
  storage_.Inherit({});
  promoter_->DropClaims();
  if (!promoted.ok() || !in_order) return promoted;
  last_ = fallback_ = nullptr;
  const std::shared_ptr<const Surveyed> owned = std::exchange(owned_, nullptr);
  if (owned == nullptr || !left_behind_.empty()) {
    folder().path().store().RemoveFolder(folder().path().path()).IgnoreError();
    return absl::OkStatus();
  }
  const absl::Status removed = Operation::Run(
      comm_, owner_.run, [&](Operation& operation) { return RemoveEverything(operation, *owned); });
  if (!removed.ok() && comm_->rank() == 0)
    Warn(owner_.run, absl::StrCat("files of the local tier were left behind: ", removed.message()));
  return absl::OkStatus();
}

}  // namespace shardkeep
