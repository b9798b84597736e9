#include "shardkeep/dcp/tier/local_tier.h"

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
  for (const CheckpointInfo& info : found) names.push_back(info.name);
  SK_ASSIGN_OR_RETURN(names, operation.Collect(names));
  tier->storage_.Inherit({names.begin(), names.end()});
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

absl::StatusOr<std::vector<CheckpointInfo>> LocalTier::Survey(Operation& operation) const {
  return SurveyNodes(operation, folder(), storage_.nodes());
}

absl::StatusOr<SpreadCheckpoint> LocalTier::Find(Operation& operation, const std::string& name,
                                                 bool check) const {
  SK_ASSIGN_OR_RETURN(const LocalCheckpoint checkpoint,
                      LocalCheckpoint::Open(operation, folder(), storage_.nodes(), name));
  SK_ASSIGN_OR_RETURN(const FileHolders holders, FindHolders(operation, checkpoint, check));
  return SpreadOf(checkpoint, holders, storage_.nodes(), operation.rank());
}

absl::StatusOr<std::vector<std::string>> LocalTier::Resumed(const Resumption& resumption) {
  std::set<std::string> needed(resumption.unpromoted.begin(), resumption.unpromoted.end());
  needed.insert(resumption.loaded);
  storage_.Inherit(std::move(needed));
  owner_.lineage.SetLocal({});
  last_ = nullptr;
  promoted_.clear();
  durable_step_ = resumption.step;
  owns_tier_ = resumption.takes_over;

  std::vector<std::string> warnings;
  for (const std::string& name : resumption.unpromoted) {
    const auto open = [&](Operation& operation) -> absl::StatusOr<LocalCheckpoint> {
      SK_ASSIGN_OR_RETURN(LocalCheckpoint checkpoint,
                          LocalCheckpoint::Open(operation, folder(), storage_.nodes(), name));
      SK_RETURN_IF_ERROR(FindHolders(operation, checkpoint, false).status());
      return checkpoint;
    };
    auto opened = Operation::RunWithResult<LocalCheckpoint>(owner_.options.comm, owner_.run, open);
    if (HasTag(opened.status(), kIncompleteTag) && name != resumption.loaded) {
      warnings.push_back(absl::StrCat(
          "the checkpoint ", Quoted(name),
          " was on its way to the run folder, and is lost: ", opened.status().message()));
      continue;
    }
    SK_RETURN_IF_ERROR(opened.status());
    const auto checkpoint = std::make_shared<const LocalCheckpoint>(*std::move(opened));
    if (name == resumption.loaded) last_ = checkpoint;
    promoter_->Add({.checkpoint = checkpoint, .required = true});
  }
  return warnings;
}

std::unique_ptr<LocalTarget> LocalTier::TargetFor(const Label& label, bool pinned) {
  return std::make_unique<LocalSave>(storage_, owner_.lineage, *promoter_, outcome_, label, pinned);
}

bool LocalTier::IsDue(int64_t step) const {
  const int64_t every = owner_.options.durable_every.value_or(1);
  return step % every == 0 || step / every > durable_step_ / every;
}

absl::Status LocalTier::Saved(const std::shared_ptr<Communicator>& comm, const Label& label,
                              bool exported, bool is_urgent) {
  const LocalOutcome outcome = std::exchange(outcome_, {});
  last_ = outcome.checkpoint;
  owns_tier_ = true;
  const Retention& retention = owner_.options.retention;
  using Numbers = std::vector<int64_t>;
  const auto ask = [&](Operation& operation) {
    return operation.Announce<Numbers>([&] {
      return Numbers{promoter_->FirstUntold(),
                     owner_.lineage.IsAmongBest(label, retention) ? 1 : 0};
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
    is_urgent |= outcome.is_exposed;
    const bool is_for_good = retention.keep_every && label.step % *retention.keep_every == 0;
    Promoter::Job job{last_, is_urgent || exported || is_for_good || last_->pinned};
    job.exported = exported;
    if (is_among_best) job.score = ScoreOf(last_->record().label, retention);
    if (job.required || job.score || IsDue(label.step)) {
      durable_step_ = label.step;
      const int64_t number = promoter_->Add(std::move(job));
      if (is_urgent) awaited_job = number;
    }
  }

  absl::Status status = promoter_->Tell(failed_job);
  status.Update(promoter_->Tell(awaited_job));
  status.Update(promoter_->Await(kMostOnTheWay));
  std::set<std::string> needed = promoter_->Names();
  if (last_ != nullptr) needed.insert(last_->folder.Name());
  storage_.Tidy(needed);
  // On a thread of Shardkeep's own, since it may pin memory for a GPU.
  std::async(std::launch::async, [&] {
    const bool has_room = last_ != nullptr && !outcome.is_exposed;
    has_room ? storage_.files.KeepSpares(folder().path(), last_->files)
             : storage_.files.RemoveFree();
  }).get();
  return status;
}

absl::Status LocalTier::Perform(const Promoter::Job& job) {
  const LocalCheckpoint& checkpoint = *job.checkpoint;
  const RunRecord& record = checkpoint.record();
  const auto attempt = [&](bool from_any) {
    return Operation::RunWithResult<SaveReport>(comm_, owner_.run, [&](Operation& operation) {
      return Promote(operation, checkpoint, owner_.make_call(record, checkpoint.pinned), from_any);
    });
  };
  absl::StatusOr<SaveReport> report = attempt(!checkpoint.is_own);
  if (checkpoint.is_own && absl::IsDataLoss(report.status())) {
    if (comm_->rank() == 0)
      Warn(owner_.run, absl::StrCat(report.status().message(), ". Its mirror is tried"));
    report = attempt(true);
  }
  SK_RETURN_IF_ERROR(report.status());
  promoted_ = checkpoint.folder.Name();

  // Another job that has closed beside this one may have taken the mark away.
  const Location& root = owner_.lineage.run().root();
  if (checkpoint.is_own && comm_->rank() == 0 &&
      absl::IsNotFound(root.store().Stat((root / kTierMarkName).path()).status())) {
    const absl::Status marked = WriteTierMark(root, {record, folder().local().path()});
    if (!marked.ok()) Warn(owner_.run, std::string(marked.message()));
  }
  const absl::Status after = owner_.on_promoted(record.label, job.exported, *report, comm_);
  return after.ok() ? after : Tagged(after, kAfterCommitTag);
}

absl::Status LocalTier::PromoteLast(std::optional<std::chrono::milliseconds> patience) {
  SK_RETURN_IF_ERROR(Await());
  if (last_ == nullptr || last_->folder.Name() == promoted_) return absl::OkStatus();
  SK_RETURN_IF_ERROR(promoter_->Tell(
      promoter_->Add({.checkpoint = last_, .required = true, .patience = patience})));
  return Await();
}

absl::Status LocalTier::Secure(int64_t step) {
  return last_ != nullptr && last_->record().label.step == step ? PromoteLast(std::nullopt)
                                                                : Await();
}

absl::Status LocalTier::RemoveEverything(Operation& operation) {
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
  const absl::Status promoted =
      PromoteLast(in_order ? std::nullopt : std::optional<std::chrono::milliseconds>(kBriefWait));
  last_ = nullptr;
  storage_.Inherit({});
  if (!promoted.ok() || !in_order) return promoted;
  if (!std::exchange(owns_tier_, false)) {
    folder().path().store().RemoveFolder(folder().path().path()).IgnoreError();
    return absl::OkStatus();
  }
  const absl::Status removed =
      Operation::Run(comm_, owner_.run, std::bind_front(&LocalTier::RemoveEverything, this));
  if (!removed.ok() && comm_->rank() == 0)
    Warn(owner_.run, absl::StrCat("files of the local tier were left behind: ", removed.message()));
  return absl::OkStatus();
}

}  // namespace shardkeep
