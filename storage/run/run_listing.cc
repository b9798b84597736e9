#include "shardkeep/storage/run/run_listing.h"

#include <algorithm>

#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/run/ancestry.h"
#include "shardkeep/storage/run/run_survey.h"

namespace shardkeep {
namespace {

absl::StatusOr<TierFolder> TierFolderOf(const Location& root, const Location& local) {
  SK_RETURN_IF_ERROR(local.Validate());
  SK_ASSIGN_OR_RETURN(const std::string name, TierFolder::NameFor(root));
  return TierFolder(local, name);
}

// Removes from this node the local checkpoints that no resume would take, and appends them to
// `gone`.
absl::Status PruneLocal(RunFolder& run, const Location& local, const PruneOptions& options,
                        std::vector<CheckpointInfo>& gone) {
  SK_ASSIGN_OR_RETURN(const TierFolder folder, TierFolderOf(run.root(), local));
  // The mark is written before a job's first local index, so it must be read after the listing.
  SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> listed, folder.List());
  SK_ASSIGN_OR_RETURN(const RunSurvey survey, RunSurvey::Of(run, RunSurvey::Role::kOwn));
  SK_RETURN_IF_ERROR(survey.tier_fault());
  std::set<std::string> kept;
  for (const CheckpointInfo& info : listed) {
    if (survey.Admits(info) && !survey.HasCaughtUpWith(info)) {
      kept.insert(info.name);
      continue;
    }
    if (!options.dry_run) SK_RETURN_IF_ERROR(folder.Remove(info.name));
    gone.push_back(info);
  }
  if (options.dry_run || (!kept.empty() && !options.unfinished)) return absl::OkStatus();
  SK_RETURN_IF_ERROR(folder.RemoveAllBut(kept));
  return local.store().RemoveFolder(folder.path().path());
}

}  // namespace

absl::Status AddLocalCheckpoints(const Location& root, const TierFolder& folder,
                                 std::vector<CheckpointInfo>& checkpoints) {
  SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> listed, folder.List());
  if (listed.empty()) return absl::OkStatus();
  RunFolder run(root);
  SK_ASSIGN_OR_RETURN(const RunSurvey survey, RunSurvey::Of(run, RunSurvey::Role::kOwn));
  for (const CheckpointInfo& info : listed) {
    const auto is_later = [&](const CheckpointInfo& other) {
      return other.sequence > info.sequence;
    };
    if (survey.Admits(info)) checkpoints.insert(std::ranges::find_if(checkpoints, is_later), info);
  }
  return absl::OkStatus();
}

absl::StatusOr<RunListing> ListRun(const Location& root, const std::optional<Location>& local) {
  RunFolder run(root);
  SK_ASSIGN_OR_RETURN(const RunSurvey survey, RunSurvey::Of(run, RunSurvey::Role::kOwn));
  RunListing listing{survey.All(), survey.Newest().status(), survey.tier()};
  std::vector<CheckpointInfo>& all = listing.checkpoints;
  if (all.empty()) SK_RETURN_IF_ERROR(root.store().List(root.path()).status());
  // A folder that is one checkpoint is no run.
  if (all.size() == 1 && all[0].name == kRunItself) all.clear();
  if (local) {
    SK_ASSIGN_OR_RETURN(const TierFolder folder, TierFolderOf(root, *local));
    SK_RETURN_IF_ERROR(AddLocalCheckpoints(root, folder, all));
  }
  return listing;
}

absl::StatusOr<std::vector<CheckpointInfo>> ListCheckpoints(const Location& root,
                                                            const std::optional<Location>& local) {
  SK_ASSIGN_OR_RETURN(RunListing listing, ListRun(root, local));
  return std::move(listing.checkpoints);
}

absl::StatusOr<std::vector<CheckpointInfo>> Prune(const Location& root, const Retention& retention,
                                                  const PruneOptions& options) {
  RunFolder run(root);
  if (!retention.metric.empty()) {
    SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, run.List());
    const auto has_metric = [&](const CheckpointInfo& info) {
      return info.label.metrics.contains(retention.metric);
    };
    // Without this check, a mistyped metric would cost the best checkpoints.
    if (std::ranges::none_of(all, has_metric)) {
      return absl::InvalidArgumentError("no checkpoint has the metric " + Quoted(retention.metric));
    }
  }
  absl::StatusOr<std::vector<CheckpointInfo>> pruned = run.Prune(retention, options);
  if (options.local && absl::IsNotFound(root.store().Stat(root.path()).status())) {
    // The run's file system may only be unmounted.
    if (!options.unfinished) {
      return absl::NotFoundError("there is no run " + Quoted(root.path()) +
                                 ". If it was deleted, add `unfinished` to free its local files");
    }
    pruned = std::vector<CheckpointInfo>();
  }
  SK_ASSIGN_OR_RETURN(std::vector<CheckpointInfo> gone, std::move(pruned));
  if (options.local) SK_RETURN_IF_ERROR(PruneLocal(run, *options.local, options, gone));
  return gone;
}

}  // namespace shardkeep
