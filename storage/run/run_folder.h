// Lists, marks and removes the native checkpoints of a run folder. Each save has a subfolder of its
// own, which is never written again; docs/format.md has the rules. The Checkpointer, Lineage and
// RunSurvey use RunFolder, and the Destinations use the Refuse functions to keep other saves out of
// a run.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/native/commit.h"
#include "shardkeep/storage/run.h"

namespace shardkeep {

// The empty file in a checkpoint's folder that makes retention keep it.
inline constexpr char kPinName[] = "pinned";
// The empty file that says that a resume has found damage in the checkpoint.
inline constexpr char kDamageName[] = "damaged";
// The symbolic link in a run folder to the checkpoint that was committed last.
inline constexpr char kLatestName[] = "latest";

// Returns the name of a save's folder in a run, such as "step-000000100-5f1c0e9a77b3d204".
std::string RunEntryName(int64_t step, uint64_t save_id);
// Returns whether RunEntryName could have made `name`.
bool IsRunEntry(const std::string& name);
// Returns the save id in a name that IsRunEntry accepts.
uint64_t SaveOfEntry(const std::string& name);

// Returns AlreadyExists if `folder`, whose listing is `names`, is a run folder, and so no place for
// a single checkpoint.
absl::Status RefuseRun(const Location& folder, const std::vector<std::string>& names);
// Returns AlreadyExists if the path leads to a checkpoint of a run, or to one of that checkpoint's
// files.
absl::Status RefuseRunMember(const Location& location);

// Returns the run folder whose `latest` is `location`, or nullopt. `latest` may be the link, or
// what a copy of the run has made of the link.
absl::StatusOr<std::optional<Location>> RunBehindLatest(const Location& location);

// One run folder. Thread-safe. Caches the indexes that it has read, but lists the folder afresh on
// each call. Every `name` parameter is the name of a save's folder.
class RunFolder {
 public:
  explicit RunFolder(Location root) : root_(std::move(root)) {}

  const Location& root() const { return root_; }

  // Returns the saves that Checkpointers have made here, finished or not, in the order of
  // SortByAge. `others`, if not null, gets the rest of the folder's names. Returns NotFound if the
  // run folder does not exist.
  absl::StatusOr<std::vector<CheckpointInfo>> List(std::vector<std::string>* others = nullptr);
  // Like List, but returns an empty list if the run folder does not exist.
  absl::StatusOr<std::vector<CheckpointInfo>> ListIfThere();
  // Returns the current condition and record of the save `name`, or NotFound if it is gone.
  absl::StatusOr<CheckpointInfo> Examine(const std::string& name);

  // Removes the checkpoints that `retention` does not keep, and returns them. Implements Prune of
  // storage/run.h.
  absl::StatusOr<std::vector<CheckpointInfo>> Prune(const Retention& retention,
                                                    const PruneOptions& options = {});

  struct Removal {
    // The checkpoints and unfinished saves to remove.
    std::vector<CheckpointInfo> going;
    // The names of the checkpoints that replace those in `going`, and so are made durable first.
    std::vector<std::string> heirs;
    // Whether to abort the uploads of saves that have no folder yet.
    bool unfinished = false;
  };
  // Carries out `removal`. Appends each checkpoint that it has removed to `gone`, also when it
  // fails to remove another.
  absl::Status Remove(const Removal& removal, std::vector<CheckpointInfo>& gone);

  // Clears an unfinished save away. Leaves the save alone if it has committed meanwhile.
  absl::Status Clear(const std::string& name, Tombstone tombstone = Tombstone::kRemove);

  // Pins or unpins a checkpoint, durably. Returns NotFound if the checkpoint is gone.
  absl::Status SetPinned(const std::string& name, bool pinned);
  // Marks a checkpoint as damaged, or removes the mark. Even if the marker file cannot be changed,
  // this RunFolder goes by `damaged` from then on.
  absl::Status SetDamaged(const std::string& name, bool damaged);

  // Points `latest` at a committed checkpoint, unless the store has no links or the name is taken
  // by something else.
  absl::Status LinkLatest(const std::string& name, uint64_t save_id);

 private:
  class Presence;
  struct Entry {
    CheckpointInfo info;
    // Whether the save has a tombstone, which makes it certain that no job can still commit it.
    bool discarded = false;
    // Whether the folder has shard files, and no index, ticket or tombstone.
    bool bare = false;
  };

  absl::StatusOr<std::vector<Entry>> Scan(std::vector<std::string>* others = nullptr);
  absl::StatusOr<std::vector<Entry>> ScanOnce(std::vector<std::string>* others);
  void FindStrays(std::vector<Entry>& entries);
  // Examines the save `name`. Returns NotFound if its folder is gone, or holds nothing of
  // Shardkeep's.
  absl::StatusOr<Entry> Inspect(const std::string& name);
  absl::Status InspectIndex(CheckpointInfo& info, const Presence& presence);
  absl::Status InspectFiles(Entry& entry);
  absl::Status AbortUploads(const Removal& removal);
  // Removes a committed checkpoint. Returns false, and leaves it, if it has been pinned meanwhile.
  absl::StatusOr<bool> RemoveCommitted(const std::string& name);

  const Location root_;
  std::mutex mutex_;
  // What the indexes that have been read say, by folder name.
  std::map<std::string, CheckpointInfo> known_;
  // What SetDamaged was told, by folder name.
  std::map<std::string, bool> found_damaged_;
  // The folders with stray files, which a rank created after its save had been cleared away.
  std::set<std::string> strays_;
};

}  // namespace shardkeep
