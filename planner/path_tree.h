// The tree that a list of paths spells out. The planner uses it to check that paths can form a
// state. SavedKeys, the exports and the `shardkeep` command use it to find the entries under a key.
#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "shardkeep/planner/path.h"

namespace shardkeep {

// Nodes are identified by their numbers, which stay valid as the tree grows.
class PathTree {
 public:
  static constexpr int kRoot = 0;
  static constexpr int kNone = -1;

  // Most nodes have at most this many children. A node's first kFewChildren children need no
  // allocation, and are found without hashing.
  static constexpr size_t kFewChildren = 4;
  using Children = absl::InlinedVector<int, kFewChildren>;

  struct Node {
    Key key = "";
    int parent = kNone;
    // The number that the caller attached to the path that ends at this node, or kNone.
    int leaf = kNone;
    // The node's children, in the order of insertion.
    Children children;
  };

  PathTree() : nodes_(1) {}

  // Allocates room for `paths` paths.
  void Reserve(size_t paths);

  // Returns the node at `path`, adding it and its ancestors if they are absent.
  int Insert(const Path& path);
  // Inserts `path`, and attaches `leaf` to its node. Returns an error if the node already had a
  // leaf.
  absl::Status Attach(const Path& path, int leaf);
  // Returns the node at `path`, or kNone.
  int Find(const Path& path) const;

  Node& operator[](int node) { return nodes_[node]; }
  const Node& operator[](int node) const { return nodes_[node]; }

  // Returns the leaf numbers attached at and under `node`, depth first.
  std::vector<int> LeavesUnder(int node) const;

  // Checks that a state could have this tree: no leaf has children, no node is both a map and a
  // list, and no list skips a position.
  absl::Status Validate() const;

 private:
  int ChildOf(int node, const Key& key) const;
  void CollectLeaves(int node, std::vector<int>& leaves) const;
  absl::Status ValidateUnder(int node, Path& path) const;

  std::vector<Node> nodes_;
  // The children of each node beyond its first kFewChildren, by the hash of their parent and key.
  // After a collision, a child is under the next number that was free. With the keys in it, the
  // table would be four times the size.
  absl::flat_hash_map<size_t, int> hashed_;
};

}  // namespace shardkeep
