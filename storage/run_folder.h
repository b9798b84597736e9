// A run folder: a folder for each save, which is never written again. docs/format.md has the rules.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/run.h"

namespace shardkeep {

inline constexpr char kPinName[] = "pinned";

// "step-000000100-5f1c0e9a77b3d204".
std::string RunEntryName(int64_t step, uint64_t save_id);
bool IsRunEntry(const std::string& name);

// AlreadyExists if a folder of these names is a run's, and so no place for one checkpoint.
absl::Status RefuseRun(const Location& folder, const std::vector<std::string>& names);

// The positions of those that go, in a list from ListCheckpoints.
std::vector<size_t> Rejects(const Retention& retention,
                            const std::vector<CheckpointInfo>& checkpoints);

// Thread-safe. It remembers the indexes that it has read, and nothing else about the folder.
class RunFolder {
 public:
  explicit RunFolder(Location root) : root_(std::move(root)) {}

  const Location& root() const { return root_; }

  // As the functions in run.h.
  absl::StatusOr<std::vector<CheckpointInfo>> List();
  absl::StatusOr<std::vector<CheckpointInfo>> Prune(const Retention& retention,
                                                    const PruneOptions& options = {});

  // The same, but empty if there is no such folder.
  absl::StatusOr<std::vector<CheckpointInfo>> ListIfThere();

  // Clears an unfinished save away. It is left alone if it has committed meanwhile.
  absl::Status Clear(const std::string& name);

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
  };

  absl::StatusOr<std::vector<Entry>> Scan();
  absl::StatusOr<std::vector<Entry>> ScanOnce();
  // NotFound if the folder is gone, or holds nothing of Shardkeep's.
  absl::StatusOr<Entry> Inspect(const std::string& name);
  absl::Status InspectIndex(CheckpointInfo& info, const Presence& presence);
  absl::Status InspectFiles(Entry& entry);
  absl::Status AbortUploads(const std::vector<Entry>& scanned, bool unfinished);
  // False if it has been pinned meanwhile.
  absl::StatusOr<bool> Remove(const std::string& name);

  const Location root_;
  std::mutex mutex_;
  std::map<std::string, CheckpointInfo> known_;
  std::map<std::string, bool> found_damaged_;
};

}  // namespace shardkeep
