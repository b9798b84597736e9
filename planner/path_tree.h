// The tree that a list of paths spells out.
#pragma once

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "shardkeep/planner/path.h"

namespace shardkeep {

class PathTree {
 public:
  static constexpr int kRoot = 0;
  static constexpr int kNone = -1;

  // Most nodes have no more children than this. Those need no allocation, and are not hashed.
  static constexpr size_t kFewChildren = 4;
  using Children = absl::InlinedVector<int, kFewChildren>;

  struct Node {
    Key key = "";
    int parent = kNone;
    // What the user of the tree attached to the path that ends here.
    int leaf = kNone;
    // In the order of insertion.
    Children children;
  };

  PathTree() : nodes_(1) {}

  // Makes room for so many paths.
  void Reserve(size_t paths);

  // The node at `path`, which is added if it is new.
  int Insert(const Path& path);
  // Attaches `leaf` to the node at `path`. An error if that has one.
  absl::Status Attach(const Path& path, int leaf);
  // The node at `path`, or kNone.
  int Find(const Path& path) const;

  Node& operator[](int node) { return nodes_[node]; }
  const Node& operator[](int node) const { return nodes_[node]; }

  // The leaves at and under `node`, depth first.
  std::vector<int> LeavesUnder(int node) const;

  // Checks that some state has this tree: no leaf has children, no node is both a map and a list,
  // and no list skips a position.
  absl::Status Validate() const;

 private:
  int ChildOf(int node, const Key& key) const;
  void CollectLeaves(int node, std::vector<int>& leaves) const;
  absl::Status ValidateUnder(int node, Path& path) const;

  std::vector<Node> nodes_;
  // All but the first few children of each node, by the hash of their parent and key, or by the
  // next number that was free. With keys in it, the table would be four times the size.
  absl::flat_hash_map<size_t, int> hashed_;
};

}  // namespace shardkeep
