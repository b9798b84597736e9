#include "shardkeep/storage/run/ancestry.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"

namespace shardkeep {
namespace {

// Of two heads (checkpoints that no other has seen), returns whether `highest`, the one with the
// highest step, safely wins over `other`: they have a common ancestor, and `other` has not passed
// over a checkpoint that `highest` continues.
bool Outruns(const RunRecord& highest, const RunRecord& other) {
  std::vector<uint64_t> jobs = {highest.ancestry.job};
  for (const uint64_t job : highest.ancestry.kin | std::views::keys) jobs.push_back(job);
  bool related = false;
  for (const uint64_t job : jobs) {
    const Ancestry::Kinship ours = KinshipOf(highest, job);
    const Ancestry::Kinship theirs = KinshipOf(other, job);
    if (theirs.seen > theirs.continued && ours.continued > theirs.continued) return false;
    related |= ours.continued > 0 && theirs.continued > 0;
  }
  return related;
}

}  // namespace

Ancestry::Kinship KinshipOf(const RunRecord& record, uint64_t job) {
  const auto found = record.ancestry.kin.find(job);
  Ancestry::Kinship kinship;
  if (found != record.ancestry.kin.end()) kinship = found->second;
  if (job == record.ancestry.job) kinship.continued = record.sequence;
  // A checkpoint without a job id got its number from a listing of the whole run, so it has seen
  // every lower number.
  if (job == record.ancestry.job || record.ancestry.job == 0) kinship.seen = record.sequence - 1;
  return kinship;
}

bool HasSeen(const RunRecord& newer, const RunRecord& older) {
  return older.sequence <= KinshipOf(newer, older.ancestry.job).seen;
}

bool Continues(const RunRecord& newer, const RunRecord& older) {
  return older.sequence <= KinshipOf(newer, older.ancestry.job).continued;
}

bool Replaces(const RunRecord& newer, const RunRecord& older) {
  const Ancestry::Kinship kinship = KinshipOf(newer, older.ancestry.job);
  if (older.sequence > kinship.continued) return older.sequence <= kinship.given_up;
  return older.label.step <= newer.label.step;
}

size_t SortByAge(std::vector<CheckpointInfo>& checkpoints) {
  std::ranges::sort(checkpoints, {}, [](const CheckpointInfo& info) {
    return std::tie(info.sequence, info.label.step, info.name);
  });
  // Find how far any checkpoint has seen each job, which answers HasSeen for all pairs in one pass.
  absl::flat_hash_map<uint64_t, int64_t> seen_of_job;
  int64_t seen_of_all = 0;
  for (const CheckpointInfo& info : checkpoints) {
    for (const auto& [job, kinship] : info.ancestry.kin) {
      seen_of_job[job] = std::max(seen_of_job[job], std::min(kinship.seen, info.sequence - 1));
    }
    int64_t& own = info.ancestry.job == 0 ? seen_of_all : seen_of_job[info.ancestry.job];
    own = std::max(own, info.sequence - 1);
  }
  const auto heads = std::ranges::stable_partition(checkpoints, [&](const CheckpointInfo& info) {
    return info.sequence <= std::max(seen_of_all, seen_of_job[info.ancestry.job]);
  });
  std::ranges::stable_sort(heads, {}, [](const CheckpointInfo& info) { return info.label.step; });
  return heads.size();
}

absl::StatusOr<std::optional<CheckpointInfo>> NewestOf(std::vector<CheckpointInfo> checkpoints) {
  const size_t count = SortByAge(checkpoints);
  if (count == 0) return std::nullopt;
  const std::span<const CheckpointInfo> heads = std::span(checkpoints).last(count);
  const auto is_outrun = [&](const CheckpointInfo& head) { return Outruns(heads.back(), head); };
  if (std::ranges::all_of(heads.first(count - 1), is_outrun)) return std::move(checkpoints.back());
  std::vector<std::string> candidates;
  for (const CheckpointInfo& head : heads) candidates.push_back(AsCandidate(head));
  return InDoubt("jobs that did not know of each other have saved different histories", candidates);
}

absl::Status RefuseIfNewerIsDamaged(const std::vector<CheckpointInfo>& checkpoints,
                                    const std::optional<CheckpointInfo>& newest) {
  for (const CheckpointInfo& info : checkpoints) {
    if (info.condition == Condition::kDamaged && info.sequence == 0 &&
        (!newest || info.label.step >= newest->label.step)) {
      return absl::DataLossError(info.damage);
    }
  }
  return absl::OkStatus();
}

absl::Status InDoubt(const std::string& reason, const std::vector<std::string>& candidates) {
  return absl::FailedPreconditionError(
      absl::StrCat("the newest checkpoint is in doubt, because ", reason, ": ",
                   ListSome(candidates), ". Resume with `step`, or give the path of one"));
}

std::string AsCandidate(const CheckpointInfo& info) {
  return absl::StrCat(Quoted(info.name), " (step ", info.label.step, ")");
}

}  // namespace shardkeep
