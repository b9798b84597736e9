// Which checkpoints a Retention keeps.
#include <algorithm>
#include <cmath>
#include <set>

#include "shardkeep/storage/run_folder.h"

namespace shardkeep {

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

std::vector<size_t> Rejects(const Retention& retention,
                            const std::vector<CheckpointInfo>& checkpoints) {
  const auto& [keep_last, keep_every, keep_best, metric, higher_is_better] = retention;
  if (!keep_last && !keep_every && !keep_best) return {};
  std::set<size_t> rejects;
  std::set<int64_t> steps;
  std::vector<std::pair<double, size_t>> ranking;
  for (size_t i = checkpoints.size(); i-- > 0;) {
    const CheckpointInfo& info = checkpoints[i];
    if (info.condition != Condition::kCommitted) continue;
    const bool by_step = steps.insert(info.label.step).second &&
                         (std::ssize(steps) <= keep_last.value_or(1) ||
                          (keep_every && info.label.step % *keep_every == 0));
    if (!by_step && !info.pinned) rejects.insert(i);
    const auto score = info.label.metrics.find(metric);
    if (score != info.label.metrics.end() && !std::isnan(score->second)) {
      ranking.emplace_back(higher_is_better ? -score->second : score->second, i);
    }
  }
  std::ranges::stable_sort(ranking, {}, &std::pair<double, size_t>::first);
  ranking.resize(std::min<size_t>(ranking.size(), keep_best.value_or(0)));
  for (const auto& [score, i] : ranking) rejects.erase(i);
  return {rejects.begin(), rejects.end()};
}

}  // namespace shardkeep
