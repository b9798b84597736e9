// Which ranks share a node, and which ranks keep each other's mirrors. A node is the ranks that see
// the same local folder. NodeStorage has the job's Nodes.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/storage/run/tier_folder.h"

namespace shardkeep {

// Collective. Returns the message of the lowest rank whose `own` status is an error, or an empty
// text. The local tier tells of its failures this way, so that the operation can go on without it.
absl::StatusOr<std::string> FirstProblem(Operation& operation, const absl::Status& own);

// One rank's files on their way to one mirror, as seen from either end.
struct MirrorRoute {
  int peer = 0;
  // A number below MirrorRoutes::lanes, which no other route from the sender or to the receiver
  // has.
  int lane = 0;
};

struct MirrorRoutes {
  std::vector<MirrorRoute> outgoing;
  std::vector<MirrorRoute> incoming;
  int lanes = 0;
};

class Nodes {
 public:
  // Collective. Makes each rank's folder, and finds out which ranks see each other's files in it.
  static absl::StatusOr<Nodes> Find(Operation& operation, const TierFolder& folder);

  // `key_of` has a number for each rank, which is equal for the ranks of one node.
  explicit Nodes(const std::vector<int64_t>& key_of = {});

  int count() const { return static_cast<int>(members_.size()); }
  // Returns the ranks on the node of `rank`, in order. The first is the node's *leader*, which
  // looks after the indexes.
  const std::vector<int>& Beside(int rank) const { return members_[node_of_[rank]]; }
  bool IsLeader(int rank) const { return Beside(rank)[0] == rank; }
  // Why a rank cannot use its folder, or an empty text. Each such rank counts as a node.
  const std::string& problem() const { return problem_; }

  // Each node's files go to the next `mirrors` nodes, which must be fewer than all.
  MirrorRoutes RoutesOf(int rank, int mirrors) const;

 private:
  std::vector<std::vector<int>> members_;
  std::vector<int> node_of_;
  std::string problem_;
};

}  // namespace shardkeep
