// A checkpoint of the local tier as one rank sees it, and the rounds in which the ranks find out
// which checkpoints their nodes have, and who can supply which files. LocalSave makes the
// LocalCheckpoint of a save, a resume opens that of an earlier job, and Promote reads one.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/load/load.h"
#include "shardkeep/dcp/tier/local_file.h"
#include "shardkeep/dcp/tier/nodes.h"

namespace shardkeep {

// The tag (see base/status.h) of the DataLoss error for a checkpoint that the nodes do not have
// whole.
inline constexpr char kIncompleteTag[] = "shardkeep/incomplete";

// One shard file, or a mirror of one, that this rank answers for.
struct LocalCopy {
  ShardFile row;
  std::shared_ptr<ReadFile> file;
};

struct LocalCheckpoint {
  // Collective. Opens the checkpoint `name` that an earlier job has left. Each file on a node goes
  // to one of that node's ranks.
  static absl::StatusOr<LocalCheckpoint> Open(Operation& operation, const TierFolder& tier,
                                              const Nodes& nodes, const std::string& name);

  const RunRecord& record() const { return *run; }
  // Reads a copy whole, and returns DataLoss if it is damaged.
  absl::Status Check(const LocalCopy& copy, Workers& workers) const;

  // The checkpoint's folder on this node.
  Location folder;
  // The parts of the index. `catalog` may be null on ranks other than 0.
  uint64_t save_id = 0;
  std::vector<ShardFile> rows;
  std::shared_ptr<const RunRecord> run;
  std::shared_ptr<const std::string> catalog;
  bool pinned = false;
  bool exported = false;
  std::vector<LocalCopy> copies;

  // The rest is set only if this job has saved the checkpoint.
  bool is_own = false;
  uint64_t catalog_checksum = 0;
  // CapturedState::Output::of_tensor of this rank's records.
  std::vector<bool> of_tensor;
  // The files of `copies`, which are not filled again while they are held here.
  std::vector<std::shared_ptr<LocalFile>> files;
};

// Collective. Returns on rank 0 the checkpoints whose index some node has, and nothing elsewhere.
absl::StatusOr<std::vector<CheckpointInfo>> SurveyNodes(Operation& operation,
                                                        const TierFolder& tier, const Nodes& nodes);

// For each rank that wrote files, the ranks that have them all. The first of those is its *server*,
// which supplies the files to ranks on other nodes.
using FileHolders = std::vector<std::vector<int>>;

// Collective. Returns the holders of the checkpoint's files, or an error with kIncompleteTag. With
// `check`, only copies that have been read whole and found sound count.
absl::StatusOr<FileHolders> FindHolders(Operation& operation, const LocalCheckpoint& checkpoint,
                                        bool check);

// Returns the checkpoint as the source of a load on `rank`, which reads for itself what its own
// node has. The checkpoint must come from Open.
SpreadCheckpoint SpreadOf(const LocalCheckpoint& checkpoint, const FileHolders& holders,
                          const Nodes& nodes, int rank);

}  // namespace shardkeep
