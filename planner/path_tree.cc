#include "shardkeep/planner/path_tree.h"

#include <algorithm>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"

namespace shardkeep {

void PathTree::Reserve(size_t paths) {
  nodes_.reserve(paths + paths / 4);
  hashed_.reserve(paths);
}

int PathTree::ChildOf(int node, const Key& key) const {
  const Children& children = nodes_[node].children;
  for (size_t i = 0; i < std::min(children.size(), kFewChildren); ++i) {
    if (nodes_[children[i]].key == key) return children[i];
  }
  if (children.size() <= kFewChildren) return kNone;
  for (size_t hash = absl::HashOf(node, key);; ++hash) {
    const auto found = hashed_.find(hash);
    if (found == hashed_.end()) return kNone;
    const Node& child = nodes_[found->second];
    if (child.parent == node && child.key == key) return found->second;
  }
}

int PathTree::Insert(const Path& path) {
  int node = kRoot;
  for (const Key& key : path) {
    int child = ChildOf(node, key);
    if (child == kNone) {
      child = static_cast<int>(nodes_.size());
      if (nodes_[node].children.size() >= kFewChildren) {
        size_t hash = absl::HashOf(node, key);
        while (!hashed_.try_emplace(hash, child).second) ++hash;
      }
      nodes_[node].children.push_back(child);
      nodes_.push_back({.key = key, .parent = node});
    }
    node = child;
  }
  return node;
}

absl::Status PathTree::Attach(const Path& path, int leaf) {
  const int node = Insert(path);
  if (std::exchange(nodes_[node].leaf, leaf) == kNone) return absl::OkStatus();
  return absl::InvalidArgumentError(Quoted(path) + " is there twice");
}

int PathTree::Find(const Path& path) const {
  int node = kRoot;
  for (const Key& key : path) {
    node = ChildOf(node, key);
    if (node == kNone) break;
  }
  return node;
}

std::vector<int> PathTree::LeavesUnder(int node) const {
  std::vector<int> leaves;
  CollectLeaves(node, leaves);
  return leaves;
}

void PathTree::CollectLeaves(int node, std::vector<int>& leaves) const {
  if (nodes_[node].leaf != kNone) leaves.push_back(nodes_[node].leaf);
  for (const int child : nodes_[node].children) CollectLeaves(child, leaves);
}

absl::Status PathTree::Validate() const {
  Path path;
  return ValidateUnder(kRoot, path);
}

absl::Status PathTree::ValidateUnder(int node, Path& path) const {
  const auto refuse = [&](const char* problem) {
    return absl::InvalidArgumentError(absl::StrCat(Quoted(path), problem));
  };
  const Children& children = nodes_[node].children;
  if (nodes_[node].leaf != kNone && !children.empty()) {
    return refuse(" is both a value and a container");
  }
  for (const int child : children) {
    const Key& key = nodes_[child].key;
    if (key.is_position() != nodes_[children.front()].key.is_position()) {
      return refuse(" is both a map and a list");
    }
    if (key.is_position() && (key.number() < 0 || key.number() >= std::ssize(children))) {
      return refuse(" is a list that skips a position");
    }
    if (nodes_[child].children.empty()) continue;
    path.push_back(key);
    SK_RETURN_IF_ERROR(ValidateUnder(child, path));
    path.pop_back();
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
