#include "shardkeep/storage/run/retention.h"

#include <algorithm>
#include <cmath>

#include "absl/container/flat_hash_set.h"
#include "shardkeep/storage/run/ancestry.h"

namespace shardkeep {
namespace {

using History = std::vector<const CheckpointInfo*>;

// Returns whether the checkpoints have metrics, but none has `metric`. Its name may then be
// mistyped, and all checkpoints are kept so that the best is not lost.
bool LacksMetric(const History& history, const std::string& metric) {
  const auto has_any = [](const CheckpointInfo* info) { return !info->label.metrics.empty(); };
  const auto has_it = [&](const CheckpointInfo* info) {
    return info->label.metrics.contains(metric);
  };
  return std::ranges::any_of(history, has_any) && std::ranges::none_of(history, has_it);
}

std::vector<bool> KeptOf(const Retention& retention, const History& history) {
  const auto& [keep_last, keep_every, keep_best, metric, higher_is_better] = retention;
  std::vector<bool> kept(history.size(), true);
  if (keep_best ? LacksMetric(history, metric) : !keep_last && !keep_every) return kept;
  absl::flat_hash_set<int64_t> steps(history.size());
  std::vector<std::pair<double, size_t>> ranking;
  for (size_t i = history.size(); i-- > 0;) {
    const Label& label = history[i]->label;
    const bool by_step =
        steps.insert(label.step).second && (std::ssize(steps) <= keep_last.value_or(1) ||
                                            (keep_every && label.step % *keep_every == 0));
    kept[i] = by_step || history[i]->pinned;
    const auto score = label.metrics.find(metric);
    if (score != label.metrics.end() && !std::isnan(score->second)) {
      ranking.emplace_back(higher_is_better ? -score->second : score->second, i);
    }
  }
  std::ranges::stable_sort(ranking, {}, &std::pair<double, size_t>::first);
  ranking.resize(std::min<size_t>(ranking.size(), keep_best.value_or(0)));
  for (const auto& [score, i] : ranking) kept[i] = true;
  return kept;
}

}  // namespace

absl::Status Retention::Validate() const {
  if (keep_last.value_or(1) < 1 || keep_every.value_or(1) < 1 || keep_best.value_or(1) < 1) {
    return absl::InvalidArgumentError(
        "`keep_last`, `keep_every` and `keep_best` must be at least 1, if they are given");
  }
  if (keep_best.has_value() == metric.empty()) {
    return absl::InvalidArgumentError("`keep_best` and `metric` go together");
  }
  return absl::OkStatus();
}

Verdict Judge(const Retention& retention, const RunRecord& newest,
              const std::vector<CheckpointInfo>& checkpoints) {
  History history;
  for (const CheckpointInfo& info : checkpoints) {
    if (info.condition == Condition::kCommitted && Replaces(newest, info)) history.push_back(&info);
  }
  // Checkpoints that a job gave up by going back to an earlier step count as older than those that
  // `newest` continues.
  std::ranges::stable_partition(
      history, [&](const CheckpointInfo* info) { return !Continues(newest, *info); });
  const std::vector<bool> kept = KeptOf(retention, history);
  Verdict verdict;
  for (size_t i = 0; i < history.size(); ++i) {
    (kept[i] ? verdict.kept : verdict.rejected).push_back(history[i]);
  }
  return verdict;
}

}  // namespace shardkeep
