#include "shardkeep/storage/run/lineage.h"

#include <algorithm>
#include <cmath>
#include <ctime>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/parallel.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/run/ancestry.h"
#include "shardkeep/storage/run/held_checkpoints.h"
#include "shardkeep/storage/run/retention.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

// A record remembers this many jobs that have no checkpoint left, in case a listing missed one,
// and as many cleared saves.
constexpr size_t kRemembered = 32;
// Before a removal, this many of the checkpoints that it relies on are examined again.
constexpr size_t kMostRechecked = 16;
// A save avoids the files of this many damaged checkpoints, the newest.
constexpr size_t kMostAvoided = 8;

void ForgetOldJobs(const std::vector<CheckpointInfo>& listed, Ancestry& ancestry) {
  std::set<uint64_t> present;
  for (const CheckpointInfo& info : listed) present.insert(info.ancestry.job);
  std::vector<std::pair<int64_t, uint64_t>> absent;
  for (const auto& [job, kinship] : ancestry.kin) {
    if (!present.contains(job)) absent.emplace_back(kinship.seen, job);
  }
  std::ranges::sort(absent, std::greater<>());
  for (size_t i = kRemembered; i < absent.size(); ++i) ancestry.kin.erase(absent[i].second);
}

// Returns `info` with only the job id left of its ancestry, which is all that retention needs of a
// checkpoint that it judges.
CheckpointInfo WithoutKin(CheckpointInfo info) {
  info.ancestry = {.job = info.ancestry.job};
  return info;
}

}  // namespace

void Lineage::Begin(const RunSurvey& own, const CheckpointInfo* parent, bool rolls_back) {
  RunRecord next{.sequence = std::max<int64_t>(next_.sequence, 1)};
  Ancestry& ancestry = next.ancestry;
  ancestry.cleared = next_.ancestry.cleared;
  const bool is_native = parent != nullptr && parent->sequence > 0;
  if (is_native) {
    next.sequence = std::max(next.sequence, parent->sequence + 1);
    next.parent = parent->name;
    ancestry = parent->ancestry;
    Ancestry::Kinship& kinship = ancestry.kin[parent->ancestry.job];
    kinship.continued = parent->sequence;
    kinship.seen = std::max(kinship.seen, parent->sequence);
  }
  ancestry.job = RandomId() | 1;
  ancestry.foreign_step = std::max(ancestry.foreign_step, own.HighestForeignStep());
  for (const CheckpointInfo& info : own.native()) {
    if (info.sequence == 0) continue;
    next.sequence = std::max(next.sequence, info.sequence + 1);
    Ancestry::Kinship& kinship = ancestry.kin[info.ancestry.job];
    kinship.seen = std::max(kinship.seen, info.sequence);
    if (rolls_back && is_native && Continues(info, *parent)) {
      kinship.given_up = std::max(kinship.given_up, info.sequence);
    }
  }
  ForgetOldJobs(own.native(), ancestry);
  next_ = std::move(next);
  const auto newest = std::ranges::max_element(own.native(), {}, &CheckpointInfo::sequence);
  has_diverged_ = rolls_back || (parent == nullptr && own.HasReadableForeign()) ||
                  (newest != own.native().end() && !Continues(next_, *newest));

  const std::scoped_lock lock(mutex_);
  history_.clear();
  unrelated_step_ = -1;
  damaged_.clear();
  for (const CheckpointInfo& info : own.native()) {
    if (info.local) continue;
    highest_ = std::max(highest_, info.sequence);
    if (info.condition == Condition::kDamaged && (!is_native || info.name != parent->name))
      damaged_.push_back(info.name);
    const Ancestry::Kinship kinship = KinshipOf(next_, info.ancestry.job);
    if (info.sequence > 0 && info.sequence <= std::max(kinship.continued, kinship.given_up)) {
      history_.push_back(WithoutKin(info));
      // The survey was made before the resume could find that its parent has been mended.
      if (is_native && info.name == parent->name) history_.back().condition = Condition::kCommitted;
    } else if (info.condition == Condition::kCommitted) {
      unrelated_step_ = std::max(unrelated_step_, info.label.step);
    }
  }
  std::ranges::stable_sort(history_, {}, &CheckpointInfo::sequence);
}

void Lineage::Resumed(const RunSurvey& own, const CheckpointInfo& parent, bool rolls_back) {
  Begin(own, &parent, rolls_back);
  has_place_ = true;
}

void Lineage::BeginResume() { held_since_ = HeldSoFar(); }

absl::Status Lineage::Admit(int64_t step) {
  if (has_place_) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(RunSurvey own, RunSurvey::Of(run_, RunSurvey::Role::kOwn));
  SK_RETURN_IF_ERROR(own.AddLocal(local_));
  const std::optional<int64_t> reached = own.ReachedStep();
  if (!start_over_ && step < reached) {
    held_since_ = HeldSoFar();
    return absl::AlreadyExistsError(absl::StrCat(
        "the run ", Quoted(run_.root().path()), " has reached step ", reached.value_or(0),
        ", and this job would save step ", step, " without having resumed from it. Resume first, ",
        "choose another folder, or set `start_over` to begin again beside the old checkpoints"));
  }
  Begin(own, start_over_ ? nullptr : LastHeld(own.native(), held_since_), false);
  return absl::OkStatus();
}

absl::Status Lineage::ClearRemains() {
  std::vector<std::string> names = std::exchange(failed_, {});
  const size_t own = names.size();
  absl::Status status;
  if (!has_cleared_) {
    const absl::StatusOr<std::vector<CheckpointInfo>> all = run_.ListIfThere();
    status = all.status();
    has_cleared_ = all.ok();
    for (const CheckpointInfo& info : all.value_or(std::vector<CheckpointInfo>())) {
      if (info.condition == Condition::kUnfinished) names.push_back(info.name);
    }
  }
  std::vector<uint64_t>& cleared = next_.ancestry.cleared;
  for (size_t i = 0; i < names.size(); ++i) {
    // This job's own ranks have all left its failed saves, and so write no more files.
    const bool keeps = i >= own && names.size() - i <= kRemembered;
    const absl::Status outcome =
        run_.Clear(names[i], keeps ? Tombstone::kKeep : Tombstone::kRemove);
    if (!outcome.ok()) failed_.push_back(names[i]);
    status.Update(outcome);
    // A save that committed just in time is left alone, and must not be taken for a stray.
    const absl::StatusOr<CheckpointInfo> left = run_.Examine(names[i]);
    if (left.ok() ? left->sequence > 0 : !absl::IsNotFound(left.status())) continue;
    const std::scoped_lock lock(mutex_);
    cleared.push_back(SaveOfEntry(names[i]));
    if (keeps) tombstones_.push_back(names[i]);
    if (cleared.size() > kRemembered) cleared.erase(cleared.begin());
  }
  return status;
}

void Lineage::RemoveTombstones() {
  std::erase_if(tombstones_, [&](const std::string& name) { return run_.Clear(name).ok(); });
}

Donors Lineage::DonorsFor(const Label& label, const Retention& retention) {
  const std::scoped_lock lock(mutex_);
  CheckpointInfo coming{next_};
  coming.label = label;
  coming.condition = Condition::kCommitted;
  history_.push_back(coming);
  std::vector<const CheckpointInfo*> others = Judge(retention, coming, history_).kept;
  std::erase(others, &history_.back());
  history_.pop_back();

  Donors donors;
  if (!others.empty()) {
    // After a rollback, the checkpoint that the job goes on from is not the last that was saved.
    const CheckpointInfo* latest = std::ranges::max(others, {}, &CheckpointInfo::sequence);
    donors.avoided = {others.back()->name};
    if (latest != others.back()) donors.avoided.push_back(latest->name);
  }
  std::ranges::copy(damaged_ | std::views::reverse | std::views::take(kMostAvoided),
                    std::back_inserter(donors.avoided));
  for (const CheckpointInfo& info : history_ | std::views::reverse) {
    if (info.condition != Condition::kCommitted ||
        std::ranges::count(donors.avoided, info.name) > 0)
      continue;
    donors.source = info.name;
    break;
  }
  return donors;
}

RunRecord Lineage::NextRecord(const Label& label) {
  const std::scoped_lock lock(mutex_);
  RunRecord record = next_;
  record.label = label;
  record.time = std::time(nullptr);
  // A commit that reports a failure may have happened, so its number is never used again.
  ++next_.sequence;
  return record;
}

RunRecord Lineage::ForPromotion(RunRecord record) {
  const std::scoped_lock lock(mutex_);
  record.ancestry.cleared = next_.ancestry.cleared;
  if (record.ancestry.job == next_.ancestry.job) record.parent = next_.parent;
  return record;
}

void Lineage::CommittedLocally(const RunRecord& record) {
  has_place_ = true;
  NoteHeld(record);
}

bool Lineage::IsAmongBest(const Label& label, const Retention& retention,
                          const std::vector<RunRecord>& coming) {
  const auto own = label.metrics.find(retention.metric);
  if (!retention.keep_best || own == label.metrics.end() || std::isnan(own->second)) return false;
  std::set<int64_t> better;
  const auto compare = [&](const RunRecord& record) {
    const auto other = record.label.metrics.find(retention.metric);
    if (other != record.label.metrics.end() &&
        (retention.higher_is_better ? other->second > own->second : other->second < own->second))
      better.insert(record.sequence);
  };
  std::ranges::for_each(coming, compare);
  const std::scoped_lock lock(mutex_);
  for (const CheckpointInfo& info : history_) {
    if (info.condition == Condition::kCommitted) compare(info);
  }
  return *retention.keep_best > std::ssize(better);
}

bool Lineage::Committed(CheckpointInfo info) {
  has_place_ = true;
  const std::scoped_lock lock(mutex_);
  const bool is_newest = info.sequence >= highest_;
  highest_ = std::max(highest_, info.sequence);
  if (info.ancestry.job == next_.ancestry.job) has_diverged_ = false;
  const bool is_continued = Continues(next_, info);
  if (is_newest && is_continued) {
    NoteHeld(info);
    next_.parent = info.name;
    last_ = static_cast<const RunRecord&>(info);
  }
  if (is_continued || Replaces(next_, info)) {
    const auto place =
        std::ranges::upper_bound(history_, info.sequence, {}, &CheckpointInfo::sequence);
    history_.insert(place, WithoutKin(std::move(info)));
  }
  return is_newest;
}

void Lineage::Failed(const std::string& name) {
  failed_.push_back(name);
  const absl::StatusOr<CheckpointInfo> info = run_.Examine(name);
  // The commit may have happened despite the error, and Committed may or may not have been called
  // for it.
  std::unique_lock lock(mutex_);
  const bool is_known = std::ranges::count(history_, name, &CheckpointInfo::name) > 0;
  lock.unlock();
  if (info.ok() && info->sequence > 0 && !is_known) Committed(*info);
}

void Lineage::NotePin(const std::string& name, bool pinned) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(history_, name, &CheckpointInfo::name);
  if (found != history_.end()) found->pinned = pinned;
}

// Returns what retention removes. Someone else may have removed, pinned, unpinned or marked a
// checkpoint since the job learnt of it. So the checkpoints that would go, and those that would be
// left in their place, are examined first, and the plan is made again if any has changed.
absl::StatusOr<RunFolder::Removal> Lineage::PlanRemoval(const Retention& retention) {
  while (true) {
    RunFolder::Removal removal;
    std::vector<CheckpointInfo> assumed;
    {
      const std::scoped_lock lock(mutex_);
      const auto [kept, rejected] = Judge(retention, last_, history_);
      for (const CheckpointInfo* info : kept | std::views::reverse) {
        const bool is_for_good =
            retention.keep_every && info->label.step % *retention.keep_every == 0;
        if (info->pinned || (!rejected.empty() && (assumed.empty() || !is_for_good)))
          assumed.push_back(*info);
        if (assumed.size() == kMostRechecked) break;
      }
      if (!rejected.empty()) removal.heirs = {kept.back()->name};
      for (const CheckpointInfo* info : rejected) removal.going.push_back(*info);
      assumed.insert(assumed.end(), removal.going.begin(), removal.going.end());
    }
    std::vector<CheckpointInfo> actual(assumed.size());
    const int at_once = RequestsAtOnce(run_.root().store());
    SK_RETURN_IF_ERROR(InParallel(std::ssize(assumed), at_once, [&](int64_t i) {
      absl::StatusOr<CheckpointInfo> info = run_.Examine(assumed[i].name);
      if (!info.ok()) return IgnoreAbsence(info.status());
      actual[i] = *std::move(info);
      return absl::OkStatus();
    }));
    bool holds = true;
    const std::scoped_lock lock(mutex_);
    for (size_t i = 0; i < assumed.size(); ++i) {
      const bool is_committed = actual[i].condition == Condition::kCommitted;
      if (is_committed && actual[i].pinned == assumed[i].pinned) continue;
      holds = false;
      const auto known = std::ranges::find(history_, assumed[i].name, &CheckpointInfo::name);
      known->pinned = actual[i].pinned;
      if (!is_committed) history_.erase(known);
    }
    if (holds) return removal;
  }
}

absl::Status Lineage::Prune(const Retention& retention, std::vector<CheckpointInfo>& gone) {
  RunFolder::Removal removal;
  if (retention.keep_last || retention.keep_every || retention.keep_best) {
    SK_ASSIGN_OR_RETURN(removal, PlanRemoval(retention));
  }
  removal.going.insert(removal.going.end(), half_removed_.begin(), half_removed_.end());
  half_removed_.clear();
  absl::Status status = run_.Remove(removal, gone);
  std::set<std::string> ended;
  for (const CheckpointInfo& info : gone) ended.insert(info.name);
  for (const CheckpointInfo& info : removal.going) {
    if (ended.contains(info.name)) continue;
    absl::StatusOr<CheckpointInfo> left = run_.Examine(info.name);
    if (!left.ok() || left->condition != Condition::kUnfinished) continue;
    half_removed_.push_back(*std::move(left));
    ended.insert(info.name);
  }
  if (ended.empty()) return status;
  const std::scoped_lock lock(mutex_);
  std::erase_if(history_, [&](const CheckpointInfo& info) { return ended.contains(info.name); });
  return status;
}

}  // namespace shardkeep
