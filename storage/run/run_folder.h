// A run folder: a folder for each save, which is never written again. docs/format.md has the rules.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/native/commit.h"
#include "shardkeep/storage/run.h"

namespace shardkeep {

inline constexpr char kPinName[] = "pinned";
inline constexpr char kLatestName[] = "latest";

// "step-000000100-5f1c0e9a77b3d204".
std::string RunEntryName(int64_t step, uint64_t save_id);
bool IsRunEntry(const std::string& name);
// The id in such a name.
uint64_t SaveOfEntry(const std::string& name);

// AlreadyExists if a folder of these names is a run's, and so no place for one checkpoint.
absl::Status RefuseRun(const Location& folder, const std::vector<std::string>& names);
// AlreadyExists if the path leads to a checkpoint of a run, or to one of that checkpoint's files.
absl::Status RefuseRunMember(const Location& location);

// The run folder, if `location` is its `latest`: the link, or what a copy has made of the link.
absl::StatusOr<std::optional<Location>> RunBehindLatest(const Location& location);

// Thread-safe. It remembers the indexes that it has read, and nothing else about the folder.
class RunFolder {
 public:
  explicit RunFolder(Location root) : root_(std::move(root)) {}

  const Location& root() const { return root_; }

  // The folders that Checkpointers have made here, in the order of SortByAge. `others` gets the
  // rest of the names. NotFound if there is no such folder.
  absl::StatusOr<std::vector<CheckpointInfo>> List(std::vector<std::string>* others = nullptr);
  // The same, but empty if there is no such folder.
  absl::StatusOr<std::vector<CheckpointInfo>> ListIfThere();
  // One of them as it is now. NotFound if it is gone.
  absl::StatusOr<CheckpointInfo> Examine(const std::string& name);

  // As in run.h.
  absl::StatusOr<std::vector<CheckpointInfo>> Prune(const Retention& retention,
                                                    const PruneOptions& options = {});

  struct Removal {
    std::vector<CheckpointInfo> going;
    // The checkpoints that replace them, which are made durable first.
    std::vector<std::string> heirs;
    // Whether to abort the uploads of saves that have no folder yet.
    bool unfinished = false;
  };
  // Puts those that it has removed in `gone`, also when it fails to remove another.
  absl::Status Remove(const Removal& removal, std::vector<CheckpointInfo>& gone);

  // Clears an unfinished save away. It is left alone if it has committed meanwhile.
  absl::Status Clear(const std::string& name, Tombstone tombstone = Tombstone::kRemove);

  // Durably. NotFound if the checkpoint is gone.
  absl::Status SetPinned(const std::string& name, bool pinned);
  // Even after an error, this object treats the checkpoint as told.
  absl::Status SetDamaged(const std::string& name, bool damaged);

  // Points `latest` at a committed checkpoint, unless the store has no links or the name is taken
  // by something else.
  absl::Status LinkLatest(const std::string& name, uint64_t save_id);

 private:
  class Presence;
  struct Entry {
    CheckpointInfo info;
    // Whether it is certain that no job is still saving it.
    bool discarded = false;
    // Whether it has shard files, and no index, ticket or tombstone.
    bool bare = false;
  };

  absl::StatusOr<std::vector<Entry>> Scan(std::vector<std::string>* others = nullptr);
  absl::StatusOr<std::vector<Entry>> ScanOnce(std::vector<std::string>* others);
  void FindStrays(std::vector<Entry>& entries);
  // NotFound if the folder is gone, or holds nothing of Shardkeep's.
  absl::StatusOr<Entry> Inspect(const std::string& name);
  absl::Status InspectIndex(CheckpointInfo& info, const Presence& presence);
  absl::Status InspectFiles(Entry& entry);
  absl::Status AbortUploads(const Removal& removal);
  // False if it has been pinned meanwhile.
  absl::StatusOr<bool> RemoveCommitted(const std::string& name);

  const Location root_;
  std::mutex mutex_;
  std::map<std::string, CheckpointInfo> known_;
  std::map<std::string, bool> found_damaged_;
  // Files that a rank made after its save had been cleared away, by their folders' names.
  std::set<std::string> strays_;
};

}  // namespace shardkeep
