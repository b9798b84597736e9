#include "shardkeep/storage/run/run_folder.h"

#include <algorithm>
#include <optional>
#include <tuple>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "shardkeep/base/parallel.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/native/footer.h"
#include "shardkeep/storage/run/ancestry.h"
#include "shardkeep/storage/run/retention.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

constexpr int kMostScans = 4;
constexpr int kMostRemovals = 8;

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

// Returns whether any shard file in the folder is complete. If none is, the save cannot have
// committed.
absl::StatusOr<bool> HasCompleteShard(const Location& folder, const Names& names) {
  for (const std::string& name : names) {
    if (!name.ends_with(kShardSuffix)) continue;
    SK_ASSIGN_OR_RETURN(const auto file, folder.store().Open((folder / name).path()));
    SK_ASSIGN_OR_RETURN(const bool complete, HasTrailer(*file));
    if (complete) return true;
  }
  return false;
}

}  // namespace

std::string RunEntryName(int64_t step, uint64_t save_id) {
  return absl::StrFormat("step-%09d-%s", step, IdText(save_id));
}

bool IsRunEntry(const std::string& name) { return StepOf(name).has_value(); }

uint64_t SaveOfEntry(const std::string& name) {
  return ParseId(name.substr(name.size() - kIdLength)).value_or(0);
}

std::string ToString(Condition condition) {
  if (condition == Condition::kCommitted) return "committed";
  return condition == Condition::kDamaged ? "damaged" : "unfinished";
}

// Tells which files a folder has. A file system is asked for each, since a folder may have very
// many. An object store is asked once for all, since each question takes long.
class RunFolder::Presence {
 public:
  explicit Presence(Location folder) : folder_(std::move(folder)) {}

  // Call before Has. Returns NotFound if the path is no folder.
  absl::Status Look() {
    if (folder_.store().HoldsObjects()) {
      SK_ASSIGN_OR_RETURN(listed_, folder_.store().List(folder_.path()));
      return absl::OkStatus();
    }
    SK_ASSIGN_OR_RETURN(const FileInfo found, folder_.store().Stat(folder_.path()));
    return found.is_folder ? absl::OkStatus() : absl::NotFoundError("");
  }

  absl::StatusOr<bool> Has(const std::string& name) const {
    return listed_ ? std::ranges::binary_search(*listed_, name) : Exists(folder_ / name);
  }

 private:
  Location folder_;
  std::optional<Names> listed_;
};

absl::Status RunFolder::InspectIndex(CheckpointInfo& info, const Presence& presence) {
  const Location folder = root_ / info.name;
  SK_ASSIGN_OR_RETURN(const bool there, presence.Has(kIndexName));
  if (!there) return absl::NotFoundError("");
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
  for (const ShardFile& file : index.files) {
    info.bytes += file.size;
    if (file.IsReusedBy(index.save_id)) info.bytes_reused += file.size;
  }
  const std::scoped_lock lock(mutex_);
  known_[info.name] = info;
  return absl::OkStatus();
}

// Works out the condition of a folder that had no index a moment ago, from its other files.
absl::Status RunFolder::InspectFiles(Entry& entry) {
  const Location folder = root_ / entry.info.name;
  SK_ASSIGN_OR_RETURN(const Names names, root_.store().List(folder.path()));
  const auto has = [&](const char* suffix) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      return name.ends_with(suffix) && SaveOf(name).has_value();
    });
  };
  entry.discarded = has(kTombstoneSuffix);
  if (entry.discarded || has(kTicketSuffix)) return absl::OkStatus();
  if (has(kShardSuffix) || std::ranges::count(names, kIndexName) > 0) {
    absl::Status again = InspectIndex(entry.info, Presence(folder));
    if (!absl::IsNotFound(again)) return again;
    entry.bare = true;
    SK_ASSIGN_OR_RETURN(const bool may_have_committed, HasCompleteShard(folder, names));
    if (!may_have_committed) return absl::OkStatus();
    return absl::DataLossError(Quoted((folder / kIndexName).path()) + " is missing");
  }
  const auto is_marker = [](const std::string& name) {
    return name == kPinName || name == kDamageName || SaveOf(name).has_value();
  };
  return std::ranges::all_of(names, is_marker) ? absl::OkStatus() : absl::NotFoundError("");
}

absl::StatusOr<RunFolder::Entry> RunFolder::Inspect(const std::string& name) {
  const Location folder = root_ / name;
  Presence presence(folder);
  SK_RETURN_IF_ERROR(presence.Look());
  Entry entry;
  CheckpointInfo& info = entry.info;
  info.name = name;
  info.label.step = StepOf(name).value_or(0);
  absl::Status status = InspectIndex(info, presence);
  if (absl::IsNotFound(status)) status = InspectFiles(entry);
  if (absl::IsDataLoss(status)) {
    info.damage = std::string(status.message());
  } else {
    SK_RETURN_IF_ERROR(status);
  }

  // A checkpoint that is a link leads to another run's files, which this run must not remove. So it
  // counts as pinned.
  SK_ASSIGN_OR_RETURN(const std::string target, root_.store().ReadLink(folder.path()));
  if (info.condition == Condition::kUnfinished && status.ok()) {
    if (!target.empty()) return absl::NotFoundError("");
    return entry;
  }
  SK_ASSIGN_OR_RETURN(info.pinned, presence.Has(kPinName));
  info.pinned |= !target.empty();
  SK_ASSIGN_OR_RETURN(bool marked, presence.Has(kDamageName));
  const std::scoped_lock lock(mutex_);
  if (const auto told = found_damaged_.find(name); told != found_damaged_.end()) {
    marked = told->second;
  }
  if (marked && status.ok()) info.damage = "a resume found damage in " + Quoted(folder.path());
  if (!info.damage.empty()) info.condition = Condition::kDamaged;
  return entry;
}

absl::StatusOr<std::vector<RunFolder::Entry>> RunFolder::ScanOnce(Names* others) {
  SK_ASSIGN_OR_RETURN(Names names, root_.store().List(root_.path()));
  if (others != nullptr) {
    others->clear();
    std::ranges::remove_copy_if(names, std::back_inserter(*others), IsRunEntry);
  }
  std::erase_if(names, std::not_fn(IsRunEntry));
  // An entry that is left without a name stands for a folder that is gone.
  std::vector<Entry> entries(names.size());
  SK_RETURN_IF_ERROR(InParallel(std::ssize(names), RequestsAtOnce(root_.store()), [&](int64_t i) {
    absl::StatusOr<Entry> entry = Inspect(names[i]);
    if (!entry.ok()) return IgnoreAbsence(entry.status());
    entries[i] = *std::move(entry);
    return absl::OkStatus();
  }));
  const std::scoped_lock lock(mutex_);
  std::erase_if(known_,
                [&](const auto& known) { return !std::ranges::binary_search(names, known.first); });
  return entries;
}

// Marks folders of stray files as unfinished. A job whose save was cleared away may yet create a
// file, and be killed. Its folder then looks like a checkpoint that has lost its index, except that
// the job which cleared the save lists its id in Ancestry::cleared.
void RunFolder::FindStrays(std::vector<Entry>& entries) {
  for (Entry& entry : entries) {
    if (!entry.bare) continue;
    const auto has_cleared = [id = SaveOfEntry(entry.info.name)](const Entry& other) {
      return std::ranges::count(other.info.ancestry.cleared, id) > 0;
    };
    if (std::ranges::any_of(entries, has_cleared)) {
      entry.info.condition = Condition::kUnfinished;
      entry.info.damage.clear();
    }
    const std::scoped_lock lock(mutex_);
    if (entry.info.condition == Condition::kUnfinished) strays_.insert(entry.info.name);
  }
}

// Another job may commit one checkpoint and prune the previous one during a scan, which then sees
// neither. So a scan that finds any folder without a sound index counts only when the next scan
// agrees.
absl::StatusOr<std::vector<RunFolder::Entry>> RunFolder::Scan(Names* others) {
  SK_RETURN_IF_ERROR(root_.Validate());
  SK_RETURN_IF_ERROR(root_.store().Require(Need::kCurrentListings, root_.path()));
  const auto state = [](const Entry& entry) {
    return std::tie(entry.info.name, entry.info.condition);
  };
  const auto is_settled = [](const Entry& entry) { return entry.info.sequence > 0; };
  SK_ASSIGN_OR_RETURN(std::vector<Entry> entries, ScanOnce(others));
  for (int scans = 1; !std::ranges::all_of(entries, is_settled); ++scans) {
    SK_ASSIGN_OR_RETURN(std::vector<Entry> next, ScanOnce(others));
    const bool same = std::ranges::equal(entries, next, {}, state, state);
    entries = std::move(next);
    if (same || (scans >= kMostScans && std::ranges::any_of(entries, is_settled))) break;
  }
  std::erase_if(entries, [](const Entry& entry) { return entry.info.name.empty(); });
  FindStrays(entries);
  return entries;
}

absl::StatusOr<std::vector<CheckpointInfo>> RunFolder::List(Names* others) {
  SK_ASSIGN_OR_RETURN(std::vector<Entry> entries, Scan(others));
  std::vector<CheckpointInfo> all;
  all.reserve(entries.size());
  for (Entry& entry : entries) all.push_back(std::move(entry.info));
  SortByAge(all);
  return all;
}

absl::StatusOr<CheckpointInfo> RunFolder::Examine(const std::string& name) {
  SK_ASSIGN_OR_RETURN(Entry entry, Inspect(name));
  return std::move(entry.info);
}

absl::StatusOr<std::vector<CheckpointInfo>> RunFolder::ListIfThere() {
  auto all = List();
  if (absl::IsNotFound(all.status())) return std::vector<CheckpointInfo>();
  return all;
}

absl::Status RunFolder::Clear(const std::string& name, Tombstone tombstone) {
  const Location folder = root_ / name;
  const absl::StatusOr<Names> names = root_.store().List(folder.path());
  if (!names.ok()) return IgnoreAbsence(names.status());
  std::unique_lock lock(mutex_);
  const auto discard = strays_.erase(name) > 0 ? Withdraw : Discard;
  lock.unlock();
  for (const uint64_t id : SavesIn(*names)) {
    SK_RETURN_IF_ERROR(IgnoreAbsence(discard(folder, id, tombstone)));
  }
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

absl::StatusOr<bool> RunFolder::RemoveCommitted(const std::string& name) {
  const Location folder = root_ / name;
  // After a conversion in place, the id is not the one in the folder's name.
  const absl::StatusOr<Index> index = ReadIndex(folder);
  SK_RETURN_IF_ERROR(IgnoreAbsence(index.status()));
  if (!index.ok()) return true;
  // The checkpoint may have been pinned since the scan, which may be long past.
  SK_ASSIGN_OR_RETURN(const bool pinned, Exists(folder / kPinName));
  if (pinned) return false;
  SK_RETURN_IF_ERROR(IgnoreAbsence(root_.store().Retire(
      (folder / kIndexName).path(), FileOfSave(folder, index->save_id, kTombstoneSuffix))));
  SK_RETURN_IF_ERROR(Clear(name));
  return true;
}

absl::StatusOr<std::vector<CheckpointInfo>> RunFolder::Prune(const Retention& retention,
                                                             const PruneOptions& options) {
  SK_RETURN_IF_ERROR(retention.Validate());
  SK_ASSIGN_OR_RETURN(const std::vector<Entry> entries, Scan());
  Removal removal{.unfinished = options.unfinished};
  std::vector<CheckpointInfo> left;
  for (const Entry& entry : entries) {
    if (entry.info.condition == Condition::kCommitted) left.push_back(entry.info);
    if (entry.info.condition == Condition::kUnfinished && (entry.discarded || options.unfinished)) {
      removal.going.push_back(entry.info);
    }
  }
  // Each history is judged by itself, from the newest backwards.
  SortByAge(left);
  while (!left.empty()) {
    const CheckpointInfo newest = left.back();
    const Verdict verdict = Judge(retention, newest, left);
    for (const CheckpointInfo* info : verdict.rejected) removal.going.push_back(*info);
    if (!verdict.rejected.empty()) removal.heirs.push_back(newest.name);
    std::erase_if(left, [&](const CheckpointInfo& info) { return Replaces(newest, info); });
  }
  if (options.dry_run) return std::move(removal.going);
  SK_RETURN_IF_ERROR(root_.store().Require(Need::kDurableWrites, root_.path()));
  std::vector<CheckpointInfo> gone;
  SK_RETURN_IF_ERROR(Remove(removal, gone));
  return gone;
}

absl::Status RunFolder::Remove(const Removal& removal, std::vector<CheckpointInfo>& gone) {
  for (const std::string& heir : removal.heirs) {
    // The job that committed the heir may not have got as far as syncing it.
    const absl::Status synced = root_.store().Sync((root_ / heir).path());
    // If the heir is gone, another job is pruning, and knows of a newer checkpoint.
    if (!synced.ok()) return IgnoreAbsence(synced);
  }
  const std::vector<CheckpointInfo>& going = removal.going;
  // Each removal makes many requests at once itself.
  const int at_once = std::min(kMostRemovals, RequestsAtOnce(root_.store()));
  // A checkpoint that cannot be removed must not stop the removal of the others.
  std::vector<absl::StatusOr<bool>> removed(going.size(), true);
  absl::Status status = InParallel(std::ssize(going), at_once, [&](int64_t i) {
    if (going[i].condition == Condition::kCommitted) {
      removed[i] = RemoveCommitted(going[i].name);
    } else if (absl::Status cleared = Clear(going[i].name); !cleared.ok()) {
      removed[i] = std::move(cleared);
    }
    return absl::OkStatus();
  });
  status.Update(AbortUploads(removal));
  const std::scoped_lock lock(mutex_);
  for (size_t i = 0; i < going.size(); ++i) {
    status.Update(removed[i].status());
    if (!removed[i].value_or(false)) continue;
    gone.push_back(going[i]);
    known_.erase(going[i].name);
  }
  return status;
}

// Aborts the uploads of saves that have no ticket, and so cannot commit. The upload of an index
// begins just before its ticket exists, and so before its folder shows in a scan. Such an upload is
// therefore aborted only if its folder has been seen, or `removal.unfinished` is set.
absl::Status RunFolder::AbortUploads(const Removal& removal) {
  const auto has_shown = [&](const std::string& name) {
    const std::scoped_lock lock(mutex_);
    return known_.contains(name) ||
           std::ranges::count(removal.going, name, &CheckpointInfo::name) > 0;
  };
  const auto is_abandoned = [&](const std::string& path) -> absl::StatusOr<bool> {
    const Names steps = absl::StrSplit(path, '/');
    if (steps.size() != 2 || !IsRunEntry(steps[0])) return false;
    const bool settled = steps[1] == kIndexName ? removal.unfinished || has_shown(steps[0])
                                                : SaveOf(steps[1]).has_value();
    if (!settled) return false;
    const std::string ticket = IdText(SaveOfEntry(steps[0])) + kTicketSuffix;
    SK_ASSIGN_OR_RETURN(const bool alive, Exists(root_ / steps[0] / ticket));
    return !alive;
  };
  return root_.store().AbortUploads(root_.path(), is_abandoned);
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

absl::Status RefuseRun(const Location& folder, const Names& names) {
  if (std::ranges::none_of(names, IsRunEntry)) return absl::OkStatus();
  return absl::AlreadyExistsError(Quoted(folder.path()) + " is a run folder. Choose another path");
}

absl::Status RefuseRunMember(const Location& location) {
  Location folder = location.Resolved().Normalized();
  if (folder.Name() == kIndexName || SaveOf(folder.Name())) folder = folder.Parent();
  SK_ASSIGN_OR_RETURN(std::optional<Location> run, RunBehindLatest(location));
  if (IsRunEntry(folder.Name())) run = folder.Parent();
  if (!run) return absl::OkStatus();
  return absl::AlreadyExistsError(
      absl::StrCat(Quoted(location.path()), " belongs to the run ", Quoted(run->path()),
                   ", whose checkpoints are never overwritten. Save with a Checkpointer, or choose "
                   "another path"));
}

absl::StatusOr<std::optional<Location>> RunBehindLatest(const Location& location) {
  const Location latest =
      (location.Name() == kIndexName ? location.Parent() : location).Normalized();
  if (latest.Name() != kLatestName) return std::nullopt;
  Store& store = latest.store();
  const absl::StatusOr<std::string> target = store.ReadLink(latest.path());
  SK_RETURN_IF_ERROR(IgnoreAbsence(target.status()));
  if (target.ok() && !target->empty()) {
    return IsRunEntry(*target) ? std::optional(latest.Parent()) : std::nullopt;
  }
  // A `latest` that is no link may be the user's own, and then has no index with a run record.
  const absl::StatusOr<Index> index = ReadIndex(latest);
  if (index.ok() ? !index->run : !absl::IsNotFound(store.Stat(latest.path()).status())) {
    return std::nullopt;
  }
  const absl::StatusOr<Names> names = store.List(latest.Parent().path());
  SK_RETURN_IF_ERROR(IgnoreAbsence(names.status()));
  if (!names.ok() || std::ranges::none_of(*names, IsRunEntry)) return std::nullopt;
  return latest.Parent();
}

}  // namespace shardkeep
