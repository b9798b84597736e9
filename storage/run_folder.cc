#include "shardkeep/storage/run_folder.h"

#include <algorithm>
#include <optional>
#include <tuple>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/commit.h"
#include "shardkeep/storage/random_id.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

constexpr char kDamageName[] = "damaged";
constexpr char kLatestName[] = "latest";
constexpr int kMostScans = 4;

std::optional<int64_t> StepOf(const std::string& name) {
  const Names words = absl::StrSplit(name, '-');
  int64_t step = 0;
  if (words.size() != 3 || !absl::SimpleAtoi(words[1], &step)) return std::nullopt;
  const std::optional<uint64_t> id = ParseId(words[2]);
  if (!id || name != RunEntryName(step, *id)) return std::nullopt;
  return step;
}

absl::StatusOr<bool> Exists(const Location& location) {
  const absl::Status status = location.store().Stat(location.path()).status();
  SK_RETURN_IF_ERROR(IgnoreAbsence(status));
  return status.ok();
}

absl::Status SetMarker(const Location& marker, bool present) {
  return present ? marker.store().Touch(marker.path()) : marker.store().Remove(marker.path());
}

}  // namespace

std::string RunEntryName(int64_t step, uint64_t save_id) {
  return absl::StrFormat("step-%09d-%s", step, IdText(save_id));
}

bool IsRunEntry(const std::string& name) { return StepOf(name).has_value(); }

std::string ToString(Condition condition) {
  if (condition == Condition::kCommitted) return "committed";
  return condition == Condition::kDamaged ? "damaged" : "unfinished";
}

absl::Status RunFolder::InspectIndex(CheckpointInfo& info) {
  const Location folder = root_ / info.name;
  SK_RETURN_IF_ERROR(root_.store().Stat((folder / kIndexName).path()).status());
  {
    const std::scoped_lock lock(mutex_);
    if (const auto known = known_.find(info.name); known != known_.end()) {
      info = known->second;
      return absl::OkStatus();
    }
  }
  SK_ASSIGN_OR_RETURN(const Index index, ReadIndex(folder));
  if (!index.run) {
    return absl::DataLossError(Quoted(folder.path()) + " was overwritten by a plain save");
  }
  static_cast<RunRecord&>(info) = *index.run;
  info.condition = Condition::kCommitted;
  for (const ShardFile& file : index.files) info.bytes += file.size;
  const std::scoped_lock lock(mutex_);
  known_[info.name] = info;
  return absl::OkStatus();
}

// For a folder that had no index a moment ago.
absl::Status RunFolder::InspectFiles(Entry& entry) {
  const Location folder = root_ / entry.info.name;
  SK_ASSIGN_OR_RETURN(const Names names, root_.store().List(folder.path()));
  const auto has = [&](const char* suffix) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      return name.ends_with(suffix) && !SavesIn({name}).empty();
    });
  };
  entry.discarded = has(kTombstoneSuffix);
  if (entry.discarded || has(kTicketSuffix)) return absl::OkStatus();
  if (has(kShardSuffix) || std::ranges::count(names, kIndexName) > 0) {
    absl::Status again = InspectIndex(entry.info);
    if (!absl::IsNotFound(again)) return again;
    return absl::DataLossError(Quoted((folder / kIndexName).path()) + " is missing");
  }
  const auto is_marker = [](const std::string& name) {
    return name == kPinName || name == kDamageName || !SavesIn({name}).empty();
  };
  return std::ranges::all_of(names, is_marker) ? absl::OkStatus() : absl::NotFoundError("");
}

absl::StatusOr<RunFolder::Entry> RunFolder::Inspect(const std::string& name) {
  const Location folder = root_ / name;
  SK_ASSIGN_OR_RETURN(const FileInfo found, root_.store().Stat(folder.path()));
  if (!found.is_folder) return absl::NotFoundError("");
  Entry entry;
  CheckpointInfo& info = entry.info;
  info.name = name;
  info.label.step = StepOf(name).value_or(0);
  absl::Status status = InspectIndex(info);
  if (absl::IsNotFound(status)) status = InspectFiles(entry);
  if (absl::IsDataLoss(status)) {
    info.damage = std::string(status.message());
  } else {
    SK_RETURN_IF_ERROR(status);
  }

  // A link leads to another run's files, which are not for this one to remove.
  SK_ASSIGN_OR_RETURN(const std::string target, root_.store().ReadLink(folder.path()));
  if (info.condition == Condition::kUnfinished && status.ok()) {
    if (!target.empty()) return absl::NotFoundError("");
    return entry;
  }
  SK_ASSIGN_OR_RETURN(info.pinned, Exists(folder / kPinName));
  info.pinned |= !target.empty();
  SK_ASSIGN_OR_RETURN(bool marked, Exists(folder / kDamageName));
  const std::scoped_lock lock(mutex_);
  if (const auto told = found_damaged_.find(name); told != found_damaged_.end()) {
    marked = told->second;
  }
  if (marked && status.ok()) info.damage = "a resume found damage in " + Quoted(folder.path());
  if (!info.damage.empty()) info.condition = Condition::kDamaged;
  return entry;
}

absl::StatusOr<std::vector<RunFolder::Entry>> RunFolder::ScanOnce() {
  SK_ASSIGN_OR_RETURN(const Names names, root_.store().List(root_.path()));
  std::vector<Entry> entries;
  for (const std::string& name : names) {
    if (!IsRunEntry(name)) continue;
    absl::StatusOr<Entry> entry = Inspect(name);
    SK_RETURN_IF_ERROR(IgnoreAbsence(entry.status()));
    // One without a name stands for one that is gone.
    entries.push_back(std::move(entry).value_or(Entry()));
  }
  const std::scoped_lock lock(mutex_);
  std::erase_if(known_,
                [&](const auto& known) { return !std::ranges::binary_search(names, known.first); });
  return entries;
}

// Another job may commit one checkpoint and prune the last while this one looks, so that it sees
// neither. A scan with anything unsettled therefore counts only when the next one agrees.
absl::StatusOr<std::vector<RunFolder::Entry>> RunFolder::Scan() {
  const auto state = [](const Entry& entry) {
    return std::tie(entry.info.name, entry.info.condition);
  };
  const auto is_settled = [](const Entry& entry) { return entry.info.sequence > 0; };
  SK_ASSIGN_OR_RETURN(std::vector<Entry> entries, ScanOnce());
  for (int scans = 1; !std::ranges::all_of(entries, is_settled); ++scans) {
    SK_ASSIGN_OR_RETURN(std::vector<Entry> next, ScanOnce());
    const bool same = std::ranges::equal(entries, next, {}, state, state);
    entries = std::move(next);
    if (same || (scans >= kMostScans && std::ranges::any_of(entries, is_settled))) break;
  }
  std::erase_if(entries, [](const Entry& entry) { return entry.info.name.empty(); });
  // Two jobs can commit the same number at once, and must then agree on which is newer.
  std::ranges::sort(entries, {}, [](const Entry& entry) {
    return std::tie(entry.info.sequence, entry.info.label.step, entry.info.name);
  });
  return entries;
}

absl::StatusOr<std::vector<CheckpointInfo>> RunFolder::List() {
  SK_RETURN_IF_ERROR(root_.Validate());
  SK_ASSIGN_OR_RETURN(std::vector<Entry> entries, Scan());
  std::vector<CheckpointInfo> all;
  all.reserve(entries.size());
  for (Entry& entry : entries) all.push_back(std::move(entry.info));
  return all;
}

absl::StatusOr<std::vector<CheckpointInfo>> RunFolder::ListIfThere() {
  auto all = List();
  if (absl::IsNotFound(all.status())) return std::vector<CheckpointInfo>();
  return all;
}

absl::Status RunFolder::Clear(const std::string& name) {
  const Location folder = root_ / name;
  const absl::StatusOr<Names> names = root_.store().List(folder.path());
  if (!names.ok()) return IgnoreAbsence(names.status());
  for (const uint64_t id : SavesIn(*names)) SK_RETURN_IF_ERROR(IgnoreAbsence(Discard(folder, id)));
  // The markers stay with a save that has committed, or that began only now.
  const absl::StatusOr<Names> left = root_.store().List(folder.path());
  if (!left.ok()) return IgnoreAbsence(left.status());
  if (!SavesIn(*left).empty() || std::ranges::count(*left, kIndexName) > 0) return absl::OkStatus();
  for (const std::string& file : *left) {
    if (file == kPinName || file == kDamageName)
      SK_RETURN_IF_ERROR(SetMarker(folder / file, false));
  }
  return root_.store().RemoveFolder(folder.path());
}

absl::StatusOr<bool> RunFolder::Remove(const std::string& name) {
  const Location folder = root_ / name;
  const absl::StatusOr<Index> index = ReadIndex(folder);
  SK_RETURN_IF_ERROR(IgnoreAbsence(index.status()));
  if (!index.ok()) return true;
  // The scan may be long past.
  SK_ASSIGN_OR_RETURN(const bool pinned, Exists(folder / kPinName));
  if (pinned) return false;
  SK_RETURN_IF_ERROR(IgnoreAbsence(root_.store().Rename(
      (folder / kIndexName).path(), FileOfSave(folder, index->save_id, kTombstoneSuffix))));
  SK_RETURN_IF_ERROR(Clear(name));
  return true;
}

absl::StatusOr<std::vector<CheckpointInfo>> RunFolder::Prune(const Retention& retention,
                                                             const PruneOptions& options) {
  SK_RETURN_IF_ERROR(root_.Validate());
  SK_RETURN_IF_ERROR(retention.Validate());
  SK_ASSIGN_OR_RETURN(const std::vector<Entry> entries, Scan());
  std::vector<CheckpointInfo> all;
  std::vector<CheckpointInfo> going;
  std::string newest;
  for (const auto& [info, discarded] : entries) {
    all.push_back(info);
    if (info.condition == Condition::kCommitted) newest = info.name;
    if (info.condition == Condition::kUnfinished && (discarded || options.unfinished)) {
      going.push_back(info);
    }
  }
  const std::vector<size_t> rejects = retention.Rejects(all);
  for (const size_t i : rejects) going.push_back(all[i]);
  if (options.dry_run) return going;

  if (!rejects.empty()) {
    // The job that committed it may not have got as far as syncing it.
    const absl::Status synced = root_.store().Sync((root_ / newest).path());
    // If it is gone, another job is pruning, and knows of a newer one.
    if (absl::IsNotFound(synced)) return std::vector<CheckpointInfo>();
    SK_RETURN_IF_ERROR(synced);
  }
  absl::Status status;
  std::vector<CheckpointInfo> gone;
  for (const CheckpointInfo& info : going) {
    absl::StatusOr<bool> removed = true;
    if (info.condition == Condition::kCommitted) {
      removed = Remove(info.name);
    } else {
      status.Update(Clear(info.name));
    }
    status.Update(removed.status());
    if (removed.value_or(false)) gone.push_back(info);
  }
  SK_RETURN_IF_ERROR(status);
  return gone;
}

absl::Status RunFolder::SetPinned(const std::string& name, bool pinned) {
  const Location folder = root_ / name;
  SK_RETURN_IF_ERROR(SetMarker(folder / kPinName, pinned));
  SK_RETURN_IF_ERROR(root_.store().Sync(folder.path()));
  return root_.store().Stat((folder / kIndexName).path()).status();
}

absl::Status RunFolder::SetDamaged(const std::string& name, bool damaged) {
  {
    const std::scoped_lock lock(mutex_);
    found_damaged_[name] = damaged;
  }
  return SetMarker(root_ / name / kDamageName, damaged);
}

absl::Status RunFolder::LinkLatest(const std::string& name, uint64_t save_id) {
  Store& store = root_.store();
  const std::string latest = (root_ / kLatestName).path();
  const absl::StatusOr<std::string> target = store.ReadLink(latest);
  SK_RETURN_IF_ERROR(IgnoreAbsence(target.status()));
  if (target.ok() && !IsRunEntry(*target)) return absl::OkStatus();
  const std::string draft = FileOfSave(root_ / name, save_id, kLinkSuffix);
  const absl::Status linked = store.Link(name, draft);
  if (absl::IsUnimplemented(linked)) return absl::OkStatus();
  SK_RETURN_IF_ERROR(linked);
  return store.Rename(draft, latest);
}

absl::StatusOr<std::vector<CheckpointInfo>> ListCheckpoints(const Location& root) {
  return RunFolder(root).List();
}

absl::StatusOr<std::vector<CheckpointInfo>> Prune(const Location& root, const Retention& retention,
                                                  const PruneOptions& options) {
  RunFolder run(root);
  if (!retention.metric.empty()) {
    SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, run.List());
    const auto has_metric = [&](const CheckpointInfo& info) {
      return info.label.metrics.contains(retention.metric);
    };
    // A typing error would otherwise cost the best checkpoints.
    if (std::ranges::none_of(all, has_metric)) {
      return absl::InvalidArgumentError("no checkpoint has the metric " + Quoted(retention.metric));
    }
  }
  return run.Prune(retention, options);
}

}  // namespace shardkeep
