// The files of a run's local tier: its folder on one node, and its mark in the run folder.
// docs/format.md has the rules. dcp/tier/ keeps the folder, RunSurvey reads the mark, and
// ListCheckpoints and Prune look at the folder of the node that they run on.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/native/index.h"

namespace shardkeep {

inline constexpr char kTierMarkName[] = "local-tier";
// The empty file in a local checkpoint that asks for an export, as kPinName asks for a pin.
inline constexpr char kExportMarkName[] = "exported";

// Says which job has last saved to the run's local tier. A local checkpoint counts only if that job
// saved it or continues it, so what a deleted run or an abandoned history has left on a node is
// never used. A job that closes removes the mark.
struct TierMark {
  // The record of a checkpoint of that job.
  RunRecord record;
  // The job's option `local`, only to be shown.
  std::string folder;
  // A digest of the job's rules for exports.
  uint64_t export_rules = 0;
};

// Returns NotFound if the run has no mark, and DataLoss if it is damaged.
absl::StatusOr<TierMark> ReadTierMark(const Location& root);
absl::Status WriteTierMark(const Location& root, const TierMark& mark);

// A run's folder on one node. It has a subfolder for each checkpoint, named as in a run folder,
// with the index and only some of the shard files.
class TierFolder {
 public:
  // Returns the folder's name, which depends on the user and on the path of the run.
  static absl::StatusOr<std::string> NameFor(const Location& root);

  // `local` is the option of that name, in which the folder lies.
  TierFolder(Location local, const std::string& name)
      : path_(local / name), local_(std::move(local)) {}

  const Location& path() const { return path_; }
  const Location& local() const { return local_; }

  // Creates the folder, and `local` too if the folder above that exists. Returns an error if the
  // folder is a link or another user's.
  absl::Status Make() const;
  // Returns the checkpoints whose index the node has, oldest first.
  absl::StatusOr<std::vector<CheckpointInfo>> List() const;

  // Publish adds the index to the subfolder `name`. Unpublish removes the index again, and the
  // subfolder if that leaves it empty.
  absl::Status Publish(const std::string& name, const Index& index, bool pinned,
                       bool exported) const;
  absl::Status Unpublish(const std::string& name) const;
  // Removes a file, or a subfolder with its files.
  absl::Status Remove(const std::string& name) const;
  absl::Status RemoveAllBut(const std::set<std::string>& kept) const;

 private:
  Location path_;
  Location local_;
};

}  // namespace shardkeep
