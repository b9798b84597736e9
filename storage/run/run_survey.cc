#include "shardkeep/storage/run/run_survey.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/folders/file_names.h"
#include "shardkeep/storage/run/ancestry.h"

namespace shardkeep {
namespace {

bool HasPlainName(const ForeignCheckpoint& other) {
  const std::string name = std::filesystem::path(other.info.name).filename();
  return IsPlainName(name) || IsRunEntry(name);
}

}  // namespace

absl::StatusOr<RunSurvey> RunSurvey::Of(RunFolder& run, Role role) {
  const Location& root = run.root();
  RunSurvey survey(root);
  absl::StatusOr<std::vector<CheckpointInfo>> listed = run.List(&survey.other_names_);
  if (role == Role::kOwn && absl::IsNotFound(listed.status())) return survey;
  const bool is_folder = listed.ok();
  if (is_folder) {
    survey.native_ = *std::move(listed);
    if (std::erase(survey.other_names_, kTierMarkName) > 0) survey.ReadMark();
    SK_ASSIGN_OR_RETURN(survey.foreign_, FindForeignRun(root, survey.other_names_));
  } else if (const auto info = root.store().Stat(root.path()); !info.ok() || info->is_folder) {
    return listed.status();
  }
  const bool may_be_one = !is_folder || std::ranges::any_of(survey.other_names_, MarksCheckpoint);
  if (role == Role::kNamed && may_be_one && !survey.ReachedStep() &&
      survey.foreign_.checkpoints.empty()) {
    survey.foreign_.checkpoints.push_back(ExamineForeign(root, kRunItself));
  }
  return survey;
}

void RunSurvey::ReadMark() {
  absl::StatusOr<TierMark> mark = ReadTierMark(root_);
  tier_fault_ = IgnoreAbsence(mark.status());
  if (!mark.ok()) return;
  const Ancestry& marked = mark->record.ancestry;
  const auto is_known = [&](const CheckpointInfo& info) {
    const uint64_t job = info.ancestry.job;
    return info.sequence == 0 || job == marked.job || marked.kin.contains(job);
  };
  if (std::ranges::all_of(native_, is_known)) tier_ = *std::move(mark);
}

bool RunSurvey::Admits(const RunRecord& local) const {
  return tier_ &&
         (local.ancestry.job == tier_->record.ancestry.job || Continues(tier_->record, local));
}

const CheckpointInfo* RunSurvey::TwinOf(const RunRecord& local) const {
  const CheckpointInfo* twin = nullptr;
  for (const CheckpointInfo& info : native_) {
    if (info.local || info.sequence != local.sequence || info.ancestry.job != local.ancestry.job)
      continue;
    if (twin == nullptr || info.condition == Condition::kCommitted) twin = &info;
  }
  return twin;
}

bool RunSurvey::HasCaughtUpWith(const CheckpointInfo& local) const {
  return std::ranges::any_of(native_, [&](const CheckpointInfo& info) {
    return !info.local && info.condition == Condition::kCommitted && Continues(info, local) &&
           (!(local.pinned || local.exported) || info.sequence == local.sequence);
  });
}

absl::Status RunSurvey::AddLocal(const std::vector<CheckpointInfo>& local) {
  if (local.empty() || absl::IsDataLoss(tier_fault_)) return absl::OkStatus();
  for (const CheckpointInfo& info : local) {
    if (Admits(info) && TwinOf(info) == nullptr) native_.push_back(info);
  }
  SortByAge(native_);
  return tier_fault_;
}

ForeignRun RunSurvey::RivalsOf(const CheckpointInfo& native) const {
  const int64_t known = std::max(native.label.step, native.ancestry.foreign_step.value_or(0));
  ForeignRun rivals;
  for (const ForeignCheckpoint& other : foreign_.checkpoints) {
    if (other.record && HasSeen(native, *other.record)) continue;
    const bool is_later = other.info.time >= native.time || other.written == 0;
    const bool is_further =
        other.progress.step
            ? other.progress.step > known
            : native.label.epoch && other.progress.epoch > native.label.epoch && is_later;
    // Weights alone are the job's own exports, and do not count. A native record without a job id
    // has not noted which foreign checkpoints it saw, so only those that were written later count
    // against it.
    if (other.info.condition != Condition::kUnfinished && is_further &&
        (other.fault.ok() ? other.has_state() : HasPlainName(other)) &&
        (is_later || native.ancestry.job != 0)) {
      rivals.checkpoints.push_back(other);
    }
  }
  return rivals;
}

absl::StatusOr<std::optional<CheckpointInfo>> RunSurvey::Decide(
    std::optional<int64_t> step, const std::set<std::string>& passed_over) const {
  std::vector<CheckpointInfo> candidates = native_;
  std::erase_if(candidates, [&](const CheckpointInfo& info) {
    return info.condition == Condition::kUnfinished ||
           info.label.step != step.value_or(info.label.step);
  });
  if (candidates.empty()) {
    SK_ASSIGN_OR_RETURN(const ForeignCheckpoint* const other, NewestForeign(foreign_, step));
    return other == nullptr ? std::nullopt : std::optional(other->info);
  }
  for (const CheckpointInfo& passed : native_) {
    if (!passed_over.contains(passed.name)) continue;
    std::erase_if(candidates, [&](const CheckpointInfo& info) {
      return info.name == passed.name ||
             (passed.sequence > 0 && HasSeen(passed, info) && info.label.step > passed.label.step);
    });
  }
  if (step) return SortByAge(candidates) == 0 ? std::nullopt : std::optional(candidates.back());

  SK_ASSIGN_OR_RETURN(std::optional<CheckpointInfo> newest, NewestOf(std::move(candidates)));
  if (!newest) return newest;
  const ForeignRun rivals = RivalsOf(*newest);
  SK_ASSIGN_OR_RETURN(const ForeignCheckpoint* const rival, NewestForeign(rivals, std::nullopt));
  if (rival == nullptr) return newest;
  if (rival->info.time >= newest->time && HasPlainName(*rival) && newest->ancestry.job != 0)
    return rival->info;
  return InDoubt("another tool's checkpoint is further on, but may be older or no part of the run",
                 {AsCandidate(*newest), AsCandidate(rival->info)});
}

absl::StatusOr<std::optional<CheckpointInfo>> RunSurvey::Newest(
    std::optional<int64_t> step, const std::set<std::string>& passed_over) const {
  auto newest = Decide(step, passed_over);
  return newest.ok() ? newest : Within("in " + Quoted(root_.path()), newest.status());
}

std::vector<CheckpointInfo> RunSurvey::All() const {
  std::vector<CheckpointInfo> all;
  all.reserve(foreign_.checkpoints.size() + native_.size());
  for (const ForeignCheckpoint& other : foreign_.checkpoints) all.push_back(other.info);
  all.insert(all.end(), native_.begin(), native_.end());
  const std::optional<CheckpointInfo> newest = Newest().value_or(std::nullopt);
  if (!newest) return all;
  const auto place = std::ranges::find(all, newest->name, &CheckpointInfo::name);
  std::rotate(place, place + 1, all.end());
  return all;
}

std::vector<std::string> RunSurvey::ExplainPassing(const CheckpointInfo& chosen) const {
  std::vector<std::string> notes;
  if (chosen.sequence > 0) return notes;
  for (const ForeignCheckpoint& other : foreign_.checkpoints) {
    const bool is_outvoted = chosen.name == foreign_.pointer.target && chosen.label.step > 0;
    if (other.progress.step <= chosen.label.step ||
        (other.info.condition != Condition::kUnfinished && !is_outvoted))
      continue;
    notes.push_back(absl::StrCat(
        Quoted((root_ / other.info.name).path()), " is passed over, because ",
        other.info.condition == Condition::kUnfinished
            ? "its save is unfinished"
            : absl::StrCat(Quoted(foreign_.pointer.file), " names ", Quoted(chosen.name))));
  }
  return notes;
}

std::optional<int64_t> RunSurvey::ReachedStep() const {
  if (!native_.empty() && native_.back().sequence > 0) {
    int64_t step = native_.back().label.step;
    for (const ForeignCheckpoint& rival : RivalsOf(native_.back()).checkpoints) {
      step = std::max(step, rival.info.label.step);
    }
    return step;
  }
  std::optional<int64_t> step = HighestForeignStep();
  for (const CheckpointInfo& info : native_) {
    if (info.condition == Condition::kDamaged) step = std::max(step, {info.label.step});
  }
  return step;
}

std::optional<int64_t> RunSurvey::HighestForeignStep() const {
  std::optional<int64_t> step;
  for (const ForeignCheckpoint& other : foreign_.checkpoints) {
    if (other.info.condition != Condition::kUnfinished) step = std::max(step, other.progress.step);
  }
  return step;
}

bool RunSurvey::HasReadableForeign() const {
  return std::ranges::any_of(foreign_.checkpoints, [](const ForeignCheckpoint& other) {
    return other.info.condition == Condition::kCommitted;
  });
}

absl::Status RunSurvey::RefuseLookalikes() const {
  SK_ASSIGN_OR_RETURN(std::vector<std::string> found, FindLookalikes(root_, other_names_));
  if (found.empty()) return absl::OkStatus();
  for (std::string& name : found) name = Quoted(name);
  return absl::FailedPreconditionError(absl::StrCat(
      Quoted(root_.path()),
      " has no run to resume, though it holds what looks like checkpoints: ", ListSome(found),
      ". Give one as `initial`, choose another folder, or set `start_over` to begin beside them"));
}

}  // namespace shardkeep
