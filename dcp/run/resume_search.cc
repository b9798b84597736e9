#include "shardkeep/dcp/run/resume_search.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"

namespace shardkeep {

ResumeSearch::ResumeSearch(const RunContext& context, const ResumeOptions& options)
    : context_(context), options_(options), other_(options.from_run.value_or("")) {}

RunFolder& ResumeSearch::FolderOf(bool is_own) { return is_own ? context_.lineage.run() : other_; }

bool ResumeSearch::StartsFromInside() const {
  const Location& root = context_.lineage.run().root();
  const auto is_inside = [&](const std::optional<Location>& start) {
    return start && start->Resolved().Spelling().value_or("").starts_with(
                        root.Spelling().value_or("") + "/");
  };
  return is_inside(options_.initial) || is_inside(options_.from_run);
}

absl::StatusOr<std::optional<CheckpointInfo>> ResumeSearch::NewestIn(const RunSurvey& survey,
                                                                     bool is_own) {
  bool has_native = false;
  for (const CheckpointInfo& info : survey.native()) {
    has_native |= info.condition != Condition::kUnfinished;
    // A checkpoint whose index cannot be read has no sequence number and may have been the newest,
    // so it gets a warning.
    if (info.condition == Condition::kDamaged && info.sequence == 0 &&
        !tried_[is_own].contains(info.name) &&
        info.label.step == options_.step.value_or(info.label.step)) {
      PassOver(is_own, info, info.damage);
    }
  }
  auto newest = survey.Newest(options_.step, tried_[is_own]);
  // If the folder's newest checkpoint is the file that the caller gave as `initial`, and its name
  // shows no progress, the run begins from that file instead of resuming it.
  if (is_own && options_.initial && !options_.step && newest.ok()) {
    const std::string name = newest->value_or(CheckpointInfo()).name;
    if (!name.empty() && !has_native && !ProgressIn(name) && !IsCalledLast(name) &&
        (FolderOf(true).root() / name).Resolved().path() == options_.initial->Resolved().path()) {
      return std::nullopt;
    }
  }
  if (has_native || options_.step || (newest.ok() && newest->has_value())) return newest;
  // With `start_over`, or a starting point inside the folder, the caller has said what to do about
  // another tool's files that cannot be resumed. Those files are then no error.
  const bool starts_over = context_.options.start_over && !survey.HasReadableForeign();
  if (is_own && (starts_over || StartsFromInside())) return std::nullopt;
  if (newest.ok()) SK_RETURN_IF_ERROR(survey.RefuseLookalikes());
  return newest;
}

absl::StatusOr<std::optional<ResumeSearch::Choice>> ResumeSearch::Next() {
  for (const bool is_own : {true, false}) {
    // Going back to `from_run` would silently give up all of this run's progress.
    if (!is_own && (!options_.from_run || !tried_[true].empty())) break;
    SK_ASSIGN_OR_RETURN(
        RunSurvey survey,
        RunSurvey::Of(FolderOf(is_own), is_own ? RunSurvey::Role::kOwn : RunSurvey::Role::kNamed));
    if (is_own) {
      SK_RETURN_IF_ERROR(survey.AddLocal(untried_local_));
      own_survey_ = survey;
    }
    SK_ASSIGN_OR_RETURN(const std::optional<CheckpointInfo> newest, NewestIn(survey, is_own));
    if (!newest) continue;
    if (!options_.step) {
      for (std::string& note : survey.ExplainPassing(*newest)) Warn(std::move(note));
    }
    // The nodes are faster than the run folder.
    for (const CheckpointInfo& local : untried_local_) {
      if (is_own && local.sequence == newest->sequence &&
          local.ancestry.job == newest->ancestry.job)
        return current_ = {true, local};
    }
    return current_ = {is_own, *newest};
  }
  if (!damage_.empty()) {
    return absl::DataLossError("every checkpoint to resume from is damaged: " + ListSome(damage_));
  }
  if (options_.step) {
    return absl::NotFoundError(absl::StrCat("the run ", Quoted(FolderOf(true).root().path()),
                                            " has no checkpoint of step ", *options_.step));
  }
  if (!tried_[true].empty() || !tried_[false].empty()) {
    return absl::AbortedError("the checkpoint was removed while it was being read");
  }
  return std::nullopt;
}

absl::Status ResumeSearch::LocalFailed(const absl::Status& failure) {
  const CheckpointInfo& info = current_.info;
  const auto untried = std::ranges::find(untried_local_, info.name, &CheckpointInfo::name);
  const bool was_checked = info.condition == Condition::kDamaged;
  if (!was_checked && !HasTag(failure, kIncompleteTag)) {
    untried->condition = Condition::kDamaged;
    Warn(absl::StrCat("step ", info.label.step, " is tried again from the sound copies in the ",
                      "local tier: ", failure.message()));
    return absl::OkStatus();
  }
  if (!absl::IsDataLoss(failure)) return failure;
  untried_local_.erase(untried);
  lost_[info.label.step] = std::string(failure.message());
  // The first load may have written into the state, which rules out a fresh start.
  if (was_checked) damage_.push_back(absl::StrCat(Quoted(info.name), ": ", failure.message()));
  return absl::OkStatus();
}

std::optional<std::string> ResumeSearch::WarnOfUnseen() const {
  if (!own_survey_ || options_.step) return std::nullopt;
  const RunSurvey& survey = *own_survey_;
  if (!survey.tier_fault().ok())
    return absl::StrCat("the local tier is not used: ", survey.tier_fault().message());
  const std::optional<TierMark>& mark = survey.tier();
  if (!mark || std::ranges::any_of(local_, std::bind_front(&RunSurvey::Admits, &survey)))
    return std::nullopt;
  return absl::StrCat(
      "the run's last job did not close, and may have had later steps in its local tier ",
      Quoted(mark->folder),
      context_.tier != nullptr ? ". This job's nodes have none of them"
                               : ". To resume from those, set the option `local`");
}

proto::TierFindings ResumeSearch::TierFindings(bool has_loaded) const {
  proto::TierFindings findings;
  const CheckpointInfo& loaded = current_.info;
  if (!lost_.empty() && (!has_loaded || lost_.rbegin()->first > loaded.label.step)) {
    const auto& [step, reason] = *lost_.rbegin();
    findings.set_lost_step(step);
    findings.add_warnings(
        absl::StrCat("STEP ", step, " IS LOST, since it was only in the local tier: ", reason));
  }
  if (std::optional<std::string> warning = WarnOfUnseen()) findings.add_warnings(*warning);
  for (const std::string& warning : findings.warnings()) context_.log.Warn(warning);
  if (!has_loaded || !current_.is_own || !own_survey_) return findings;

  const RunSurvey& survey = *own_survey_;
  findings.set_takes_over(findings.warnings().empty() && !options_.step && !local_.empty());
  if (loaded.local) findings.set_loaded(loaded.name);
  for (const CheckpointInfo& info : untried_local_) {
    if (context_.tier->IsOwed(survey, info) ||
        (info.name == findings.loaded() && !survey.HasCaughtUpWith(info)))
      findings.add_unpromoted(info.name);
  }
  return findings;
}

absl::Status ResumeSearch::Failed(const absl::Status& failure) {
  const auto& [is_own, info] = current_;
  if (info.local) return LocalFailed(failure);
  // Another trainer's run has no marks of damage, so a resume does not fall back to an older
  // checkpoint of it. NotFound becomes Aborted, since NotFound would tell the caller to start
  // afresh.
  if (info.sequence == 0)
    return absl::IsNotFound(failure) ? absl::AbortedError(failure.message()) : failure;
  const absl::StatusOr<CheckpointInfo> now = FolderOf(is_own).Examine(info.name);
  SK_RETURN_IF_ERROR(IgnoreAbsence(now.status()));
  if (!now.ok() || now->condition == Condition::kUnfinished) {
    tried_[is_own].insert(info.name);
    return absl::OkStatus();
  }
  if (!absl::IsDataLoss(failure)) return failure;
  PassOver(is_own, info, std::string(failure.message()));
  Mark(true);
  return absl::OkStatus();
}

void ResumeSearch::Succeeded() {
  const CheckpointInfo* parent = &current_.info;
  if (parent->condition == Condition::kDamaged && !parent->local) Mark(false);
  if (!own_survey_) return;
  const CheckpointInfo* twin = parent->local ? own_survey_->TwinOf(*parent) : nullptr;
  if (twin != nullptr && twin->condition == Condition::kCommitted) parent = twin;
  context_.lineage.Resumed(*own_survey_, *parent, options_.step.has_value());
}

void ResumeSearch::PassOver(bool is_own, const CheckpointInfo& info, const std::string& damage) {
  tried_[is_own].insert(info.name);
  damage_.push_back(damage);
  Warn(absl::StrCat("THE CHECKPOINT OF STEP ", info.label.step,
                    " IS DAMAGED, and is passed over: ", damage));
}

void ResumeSearch::Mark(bool damaged) {
  if (!current_.is_own) return;
  const absl::Status marked = FolderOf(true).SetDamaged(current_.info.name, damaged);
  if (!marked.ok()) Warn(absl::StrCat("the mark of damage is out of date: ", marked.message()));
}

void ResumeSearch::Warn(std::string warning) {
  context_.log.Warn(warning);
  warnings_.push_back(std::move(warning));
}

}  // namespace shardkeep
