// Defines NewestForeign of foreign_run.h, which weighs what the counters, the names and a pointer
// say about another trainer's run. RunSurvey calls it.
#include <algorithm>
#include <compare>
#include <filesystem>
#include <ranges>
#include <regex>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/run/ancestry.h"
#include "shardkeep/storage/run/foreign_run.h"

namespace shardkeep {
namespace {

using Order = std::partial_ordering;

// Splits "last-v2.ckpt" into "last.ckpt" and 2. Lightning adds -v1, -v2 and so on to a name that is
// taken.
std::pair<std::string, int> SplitVersion(const std::string& name) {
  static const auto& pattern = *new std::regex(R"((.*)-v(\d{1,9})(\.\w+))");
  std::smatch parts;
  if (!std::regex_match(name, parts, pattern)) return {name, 0};
  return {parts[1].str() + parts[3].str(), std::stoi(parts[2])};
}

std::optional<int64_t> StepInName(const ForeignCheckpoint& other) {
  return ProgressIn(std::filesystem::path(other.info.name).filename()).value_or(Progress()).step;
}

// Collects whether any measure of progress says that the first of two checkpoints is newer, or
// older.
struct Evidence {
  // Compares one measure. Returns whether both checkpoints have it.
  bool Weigh(std::optional<int64_t> a, std::optional<int64_t> b) {
    if (!a || !b) return false;
    newer |= *a > *b;
    older |= *a < *b;
    return true;
  }

  bool tells_apart() const { return newer || older; }

  bool newer = false;
  bool older = false;
};

// Returns greater if `a` is the newer, less if `b` is, equivalent if they hold the same state, and
// unordered if the evidence conflicts or is lacking.
Order CompareAge(const ForeignCheckpoint& a, const ForeignCheckpoint& b) {
  const auto [a_stem, a_version] = SplitVersion(a.info.name);
  const auto [b_stem, b_version] = SplitVersion(b.info.name);
  const bool same_series = WithoutDigits(a_stem) == WithoutDigits(b_stem);
  Evidence evidence;
  const bool by_epoch = evidence.Weigh(a.progress.epoch, b.progress.epoch);
  // The step in a name such as epoch_3_step_10 may count from the start of the epoch.
  if (same_series && evidence.tells_apart() && !a.is_global && !b.is_global &&
      absl::StrContains(a_stem, "epoch")) {
    return a.progress.epoch <=> b.progress.epoch;
  }
  const bool by_step = (a.step_is_optimizers != b.step_is_optimizers &&
                        evidence.Weigh(a.optimizer_steps, b.optimizer_steps)) ||
                       evidence.Weigh(a.progress.step, b.progress.step);
  // A saved number that never changes is a setting, such as the steps that are planned.
  if (same_series && !evidence.tells_apart()) evidence.Weigh(StepInName(a), StepInName(b));
  // A bare number in a name may be a count of saves, which begins again with each job, so it counts
  // only if nothing else has decided. A number that is large enough to be a time always counts.
  const bool by_ordinal = same_series &&
                          (!evidence.tells_apart() || a.progress.ordinal > kLargestStep) &&
                          evidence.Weigh(a.progress.ordinal, b.progress.ordinal);
  evidence.Weigh(a.job, b.job);
  if (a_stem == b_stem) evidence.Weigh(a_version, b_version);
  if (evidence.newer && evidence.older) return Order::unordered;
  if (evidence.tells_apart()) return evidence.newer <=> evidence.older;

  if (a.sample_hash && a.sample_hash == b.sample_hash) return a.has_optimizer <=> b.has_optimizer;
  const bool a_is_last = IsCalledLast(a.info.name);
  if (!by_step && a_is_last != IsCalledLast(b.info.name)) return a_is_last <=> !a_is_last;
  if (!by_step && !by_epoch && !by_ordinal) return Order::unordered;
  if (a_version != b_version) return a_version <=> b_version;
  if (a.has_optimizer != b.has_optimizer && (by_step || (a.fault.ok() && b.fault.ok()))) {
    return a.has_optimizer <=> b.has_optimizer;
  }
  return Order::unordered;
}

// Returns whether the checkpoint's name has "best". A trainer never resumes from such a copy unless
// it is also the furthest on.
bool IsCalledBest(const ForeignCheckpoint& other) {
  return absl::StrContains(other.info.name.substr(other.info.name.rfind('/') + 1), "best");
}

std::string Describe(const ForeignCheckpoint& other) {
  std::string facts = other.progress.step    ? absl::StrCat("step ", *other.progress.step)
                      : other.progress.epoch ? absl::StrCat("epoch ", *other.progress.epoch)
                                             : "no step";
  return absl::StrCat(Quoted(other.info.name), " (", facts, other.fault.ok() ? "" : ", unreadable",
                      ")");
}

// Returns the error for an unreadable checkpoint that may be the newest. The message lists the
// readable checkpoints among `candidates`.
absl::Status Unreadable(const ForeignCheckpoint& other,
                        const std::vector<const ForeignCheckpoint*>& candidates) {
  std::vector<std::string> sound;
  for (auto one = candidates.rbegin(); one != candidates.rend(); ++one) {
    if ((*one)->fault.ok()) sound.push_back(Describe(**one));
  }
  // NotFound would tell the caller to start afresh.
  const absl::StatusCode code =
      absl::IsNotFound(other.fault) || absl::IsInvalidArgument(other.fault)
          ? absl::StatusCode::kDataLoss
          : other.fault.code();
  return {code,
          absl::StrCat(Describe(other), " may be the newest checkpoint: ", other.fault.message(),
                       sound.empty() ? ""
                                     : ". To go on from an older one, resume with its `step`: " +
                                           ListSome(sound))};
}

// Returns the checkpoint that `pointer`, a file such as DeepSpeed's `latest`, names. If another
// checkpoint is further on, a pointer that was written after it is a deliberate rollback, and any
// other pointer leaves the newest in doubt.
absl::StatusOr<const ForeignCheckpoint*> PointedAt(
    const RunPointer& pointer, const std::vector<const ForeignCheckpoint*>& candidates) {
  if (!pointer.fault.ok()) return pointer.fault;
  const auto target = std::ranges::find(
      candidates, pointer.target, [](const ForeignCheckpoint* other) { return other->info.name; });
  if (target == candidates.end()) {
    return absl::DataLossError(absl::StrCat(Quoted(pointer.file), " names ", Quoted(pointer.target),
                                            ", which is no finished checkpoint"));
  }
  if (!(*target)->fault.ok()) return Unreadable(**target, candidates);
  for (const ForeignCheckpoint* other : candidates) {
    if (other->fault.ok() && !other->is_vague && other->has_state() >= (*target)->has_state() &&
        std::is_gt(CompareAge(*other, **target)) &&
        (pointer.written == 0 || other->written == 0 || pointer.written < other->written)) {
      return InDoubt(Quoted(pointer.file) + " does not name the one that is furthest on",
                     {Describe(**target), Describe(*other)});
    }
  }
  return *target;
}

}  // namespace

absl::StatusOr<const ForeignCheckpoint*> NewestForeign(const ForeignRun& run,
                                                       std::optional<int64_t> step) {
  std::vector<const ForeignCheckpoint*> candidates;
  for (const ForeignCheckpoint& other : run.checkpoints) {
    if (other.info.condition != Condition::kUnfinished && (!step || other.progress.step == step)) {
      candidates.push_back(&other);
    }
  }
  if (!step && !run.pointer.file.empty()) return PointedAt(run.pointer, candidates);
  if (candidates.empty()) return nullptr;

  const ForeignCheckpoint* newest = candidates[0];
  for (const ForeignCheckpoint* other : candidates) {
    const Order order = CompareAge(*other, *newest);
    if (std::is_gteq(order) || (order == Order::unordered && IsCalledBest(*newest))) newest = other;
  }
  std::vector<std::string> contenders;
  for (const ForeignCheckpoint* other : candidates) {
    const Order order = CompareAge(*newest, *other);
    if (other != newest &&
        (std::is_gteq(order) || (order == Order::unordered && IsCalledBest(*other)))) {
      continue;
    }
    if (!other->fault.ok()) return Unreadable(*other, candidates);
    contenders.push_back(Describe(*other));
  }
  if (contenders.size() == 1 && newest->is_vague && !step) {
    for (const ForeignCheckpoint* other : candidates | std::views::reverse) {
      if (other != newest) contenders.push_back(Describe(*other));
    }
    return InDoubt("the name of the one that is furthest on does not say that it is this run's",
                   contenders);
  }
  if (contenders.size() == 1) return newest;
  return InDoubt("the names and the saved counters do not put these in one order", contenders);
}

}  // namespace shardkeep
