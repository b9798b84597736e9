#include "shardkeep/dcp/export/model_part.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "shardkeep/base/text.h"
#include "shardkeep/planner/path_tree.h"

namespace shardkeep {
namespace {

class Finder {
 public:
  explicit Finder(const Catalog& catalog) : catalog_(catalog) {
    for (int e = 0; e < std::ssize(catalog.entries); ++e) {
      const Path& path = catalog.entries[e].path;
      if (!catalog.quirks.IsSidePart(path)) tree_[tree_.Insert(path)].leaf = e;
    }
  }

  // Returns the dotted name of the model at or under `node`, which is at `path`.
  absl::StatusOr<std::string> Find(int node, Path path) const {
    PathTree::Children parts;
    // Whether weights lie directly under the node, and whether one of them looks like a parameter
    // rather than a statistic.
    bool has_loose = false;
    bool has_parameter = false;
    bool has_optimizer = false;
    for (const int child : tree_[node].children) {
      const int leaf = tree_[child].leaf;
      if (leaf == PathTree::kNone) {
        has_optimizer |= IsOptimizer(child);
        if (!IsOptimizer(child) && HasWeights(child) && !Text(child).ends_with("_extra_state")) {
          parts.push_back(child);
        }
      } else if (IsWeight(leaf)) {
        has_loose = true;
        has_parameter |=
            catalog_.entries[leaf].shape.size() > 1 || Text(child).find('.') != std::string::npos;
      }
    }
    if (parts.empty() && !has_optimizer) return Dotted(path);
    // A node with a model's name is the model, and its parts are its submodules, unless it holds an
    // optimizer or only wraps the model.
    if (!path.empty() && IsModelName(Text(node)) && !has_optimizer &&
        std::ranges::none_of(parts, [&](int part) {
          return Text(part) == "state_dict" || Text(part) == "module";
        })) {
      return Dotted(path);
    }
    if (parts.size() == 1 && !has_parameter && (!has_loose || IsModelName(Text(parts[0])))) {
      path.push_back(tree_[parts[0]].key);
      return Find(parts[0], std::move(path));
    }
    if (parts.empty()) parts = tree_[node].children;
    std::vector<std::string> choices;
    for (const int part : parts) {
      path.push_back(tree_[part].key);
      choices.push_back(Quoted(path));
      path.pop_back();
    }
    return absl::InvalidArgumentError(
        "it is not obvious which part is the model. Give as the prefix " + ListSome(choices) +
        ", or " + Quoted(path) + " for all of them");
  }

 private:
  std::string Text(int node) const { return absl::AsciiStrToLower(tree_[node].key.Text()); }

  static bool IsModelName(const std::string& name) {
    return name.starts_with("model") || name == "module" || name == "state_dict" || name == "net";
  }

  // Returns whether an entry looks like a weight: a floating-point or complex vector, or any tensor
  // of more dimensions. Counters and generator states do not.
  bool IsWeight(int leaf) const {
    const Entry& entry = catalog_.entries[leaf];
    return entry.kind == EntryKind::kTensor && !entry.shape.empty() &&
           (CanCast(entry.dtype, entry.dtype) || entry.shape.size() > 1);
  }

  bool HasWeights(int node) const {
    return std::ranges::any_of(tree_.LeavesUnder(node), [&](int leaf) { return IsWeight(leaf); });
  }

  bool IsOptimizer(int node) const {
    return Text(node).starts_with("optim") ||
           std::ranges::any_of(tree_[node].children, [&](int child) {
             return Text(child) == "settings" || Text(child).starts_with("param_groups");
           });
  }

  const Catalog& catalog_;
  PathTree tree_;
};

}  // namespace

absl::StatusOr<std::string> FindModelPart(const Catalog& catalog) {
  return Finder(catalog).Find(PathTree::kRoot, {});
}

}  // namespace shardkeep
