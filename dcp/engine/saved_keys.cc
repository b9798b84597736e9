#include "shardkeep/dcp/engine/saved_keys.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"

namespace shardkeep {
namespace {

// "model" and "model." mean the same.
std::optional<Path> After(const Path& path, std::string_view name) {
  if (name.ends_with('.')) name.remove_suffix(1);
  return name.empty() ? path : StripPrefix(path, name);
}

// Returns the position of the rename that applied, or -1. A side part is not under the root's name.
int Apply(const SavedKeys::Renames& rename, bool is_side_part, Path& path) {
  for (int r = 0; r < std::ssize(rename); ++r) {
    const std::optional<Path> rest = After(path, rename[r].first);
    if (!rest || (is_side_part && rename[r].first.empty())) continue;
    const std::vector<std::string> steps = absl::StrSplit(rename[r].second, '.', absl::SkipEmpty());
    path.assign(steps.begin(), steps.end());
    path.insert(path.end(), rest->begin(), rest->end());
    return r;
  }
  return -1;
}

}  // namespace

absl::Status SavedKeys::Rename(const Habits& habits, const std::string& prefix,
                               const Renames& rename) {
  changed_.reserve(paths_.size());
  std::vector<bool> applied(rename.size(), false);
  absl::flat_hash_set<std::string> new_names;
  std::vector<const Path**> untouched;
  for (const Path*& path : paths_) {
    const bool is_side_part = prefix.empty() && habits.IsSidePart(*path);
    std::optional<Path> rest = After(*path, prefix);
    path = nullptr;
    if (!rest) continue;
    path = &changed_.emplace_back(*std::move(rest));
    if (const int r = Apply(rename, is_side_part, changed_.back()); r >= 0) {
      applied[r] = true;
      new_names.insert(Dotted(*path));
    } else {
      untouched.push_back(&path);
    }
  }
  if (!prefix.empty() && changed_.empty()) {
    return absl::FailedPreconditionError("nothing is saved under the prefix " + Quoted(prefix));
  }
  for (const Path** path : untouched) {
    if (!new_names.empty() && new_names.contains(Dotted(**path))) *path = nullptr;
  }
  for (size_t r = 0; r < rename.size(); ++r) {
    if (!applied[r]) idle_renames_.push_back(rename[r].first);
  }
  return absl::OkStatus();
}

absl::StatusOr<SavedKeys> SavedKeys::Make(const Catalog& catalog, const std::string& prefix,
                                          const Renames& rename,
                                          const std::function<bool(const Path&)>& skip) {
  SavedKeys keys;
  keys.paths_.reserve(catalog.entries.size());
  keys.tree_.Reserve(catalog.entries.size());
  for (const Entry& entry : catalog.entries) keys.paths_.push_back(&entry.path);
  if (!prefix.empty() || !rename.empty())
    SK_RETURN_IF_ERROR(keys.Rename(catalog.habits, prefix, rename));
  for (int e = 0; e < std::ssize(catalog.entries); ++e) {
    const Path*& path = keys.paths_[e];
    if (path != nullptr && skip && skip(*path)) path = nullptr;
    if (path == nullptr) continue;
    const int other = std::exchange(keys.tree_[keys.tree_.Insert(*path)].leaf, e);
    if (other != PathTree::kNone) {
      return absl::InvalidArgumentError(absl::StrCat("both ", Quoted(catalog.entries[other].path),
                                                     " and ", Quoted(catalog.entries[e].path),
                                                     " would be loaded as ", Quoted(*path)));
    }
  }
  return keys;
}

std::vector<SavedKeys::Named>::const_iterator SavedKeys::Seek(const std::string& name) {
  if (names_.empty()) {
    for (int e = 0; e < std::ssize(paths_); ++e) {
      if (paths_[e] != nullptr) names_.emplace_back(Dotted(*paths_[e]), e);
    }
    std::ranges::sort(names_);
  }
  return std::ranges::lower_bound(names_, name, {}, &Named::first);
}

std::vector<int> SavedKeys::Match(const std::vector<const Path*>& wanted) {
  std::vector<int> entries(wanted.size(), kAbsent);
  std::vector<bool> taken(paths_.size(), false);
  absl::flat_hash_map<std::string, std::vector<size_t>> left;
  for (size_t i = 0; i < wanted.size(); ++i) {
    const int node = tree_.Find(*wanted[i]);
    if (node == PathTree::kNone) {
      left[Dotted(*wanted[i])].push_back(i);
    } else if (tree_[node].leaf != PathTree::kNone) {
      entries[i] = tree_[node].leaf;
      taken[entries[i]] = true;
    }
  }
  for (const auto& [name, seekers] : left) {
    for (auto named = Seek(name); named != names_.end() && named->first == name; ++named) {
      if (taken[named->second]) continue;
      for (const size_t i : seekers) {
        entries[i] = seekers.size() == 1 && entries[i] == kAbsent ? named->second : kAmbiguous;
      }
    }
  }
  return entries;
}

std::vector<SavedKeys::Below> SavedKeys::Subtree(const Path& path) {
  const int node = tree_.Find(path);
  if (node == PathTree::kNone) return SubtreeNamed(Dotted(path));
  std::vector<Below> below;
  for (const int e : tree_.LeavesUnder(node)) {
    below.push_back({e, Path(paths_[e]->begin() + std::ssize(path), paths_[e]->end())});
  }
  return below;
}

std::vector<SavedKeys::Below> SavedKeys::SubtreeNamed(const std::string& name) {
  std::vector<Below> below;
  for (auto named = Seek(name); named != names_.end() && named->first.starts_with(name); ++named) {
    if (std::optional<Path> rest = StripPrefix(*paths_[named->second], name)) {
      below.push_back({named->second, *std::move(rest)});
    }
  }
  std::ranges::sort(below, {}, &Below::entry);
  return below;
}

}  // namespace shardkeep
