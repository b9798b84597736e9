#include "shardkeep/dcp/load/match/saved_keys.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/module_notes.h"

namespace shardkeep {
namespace {

// Returns what follows the dotted `name` in `path`, or nullopt if `path` is not at or under that
// name. "model" and "model." mean the same.
std::optional<Path> After(const Path& path, std::string_view name) {
  if (name.ends_with('.')) name.remove_suffix(1);
  return name.empty() ? path : StripPrefix(path, name);
}

Path StepsOf(const std::string& name) {
  const std::vector<std::string> steps = absl::StrSplit(name, '.', absl::SkipEmpty());
  return {steps.begin(), steps.end()};
}

// Applies the first matching rename to `path`, and returns its position, or -1 if none matches. A
// rename of the root does not move a side part: a key from a file beside the model's, such as a
// Trainer's optimizer.pt.
int Apply(const SavedKeys::Renames& rename, bool is_side_part, Path& path) {
  for (int r = 0; r < std::ssize(rename); ++r) {
    const std::optional<Path> rest = After(path, rename[r].first);
    if (!rest || (is_side_part && rename[r].first.empty())) continue;
    path = StepsOf(rename[r].second);
    path.insert(path.end(), rest->begin(), rest->end());
    return r;
  }
  return -1;
}

bool LiesInStateDict(const std::vector<Note>& notes, const Path& path) {
  return std::ranges::any_of(notes, [&](const Note& note) {
    return note.topic == kModuleTopic && After(path, Dotted(note.path));
  });
}

}  // namespace

std::string DescribeIdleRename(const std::string& name) {
  return "`rename` has " + Quoted(name) + ", but nothing is saved under that name";
}

absl::Status SavedKeys::Rename(const FormatQuirks& quirks, const std::string& prefix,
                               const Renames& rename) {
  changed_.reserve(paths_.size());
  std::vector<bool> applied(rename.size(), false);
  absl::flat_hash_set<std::string> new_names;
  std::vector<const Path**> untouched;
  for (const Path*& path : paths_) {
    const bool is_side_part = prefix.empty() && quirks.IsSidePart(*path);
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

// Fills `notes_`. Renamed notes take the place of the notes that were saved under their new name.
void SavedKeys::TakeNotes(const Catalog& catalog, const std::string& prefix, const Renames& rename,
                          const std::function<bool(const Path&)>& skip) {
  std::vector<Note> renamed;
  for (const Note& note : catalog.notes) {
    std::optional<Path> path = After(note.path, prefix);
    if (!path) continue;
    const bool is_side_part = prefix.empty() && catalog.quirks.IsSidePart(note.path);
    const bool moved = Apply(rename, is_side_part, *path) >= 0;
    if (skip && !path->empty() && skip(*path)) continue;
    (moved ? renamed : notes_).push_back({*std::move(path), note.topic, note.value});
  }
  std::erase_if(notes_, [&](const Note& note) {
    return std::ranges::any_of(rename, [&](const auto& names) {
      return !renamed.empty() && !names.second.empty() && After(note.path, names.second);
    });
  });
  std::ranges::move(renamed, std::back_inserter(notes_));
  // Inside a state_dict, a module of version 1 has no note. The module needs one when a prefix or a
  // rename takes it out of that state_dict.
  const auto take_out = [&](const Path& from, Path to) {
    if (!LiesInStateDict(catalog.notes, from) || catalog.quirks.IsSidePart(from)) return;
    if (LiesInStateDict(notes_, to) || (skip && !to.empty() && skip(to))) return;
    notes_.push_back({std::move(to), std::string(kModuleTopic), FirstVersion()});
  };
  if (catalog.notes.empty()) return;
  if (!prefix.empty()) take_out(StepsOf(prefix), {});
  for (const auto& [from, to] : rename) {
    if (std::ranges::count(idle_renames_, from) > 0) continue;
    take_out(StepsOf(absl::StrCat(prefix, ".", from)), StepsOf(to));
  }
}

std::vector<Note> SavedKeys::NotesUnder(const Path& path) const {
  const std::string name = Dotted(path);
  std::vector<Note> found;
  for (const Note& note : notes_) {
    if (std::optional<Path> rest = After(note.path, name)) {
      found.push_back({*std::move(rest), note.topic, note.value});
    }
  }
  return found;
}

absl::StatusOr<SavedKeys> SavedKeys::Make(const Catalog& catalog, const std::string& prefix,
                                          const Renames& rename,
                                          const std::function<bool(const Path&)>& skip) {
  SavedKeys keys;
  keys.paths_.reserve(catalog.entries.size());
  keys.tree_.Reserve(catalog.entries.size());
  for (const Entry& entry : catalog.entries) keys.paths_.push_back(&entry.path);
  if (!prefix.empty() || !rename.empty())
    SK_RETURN_IF_ERROR(keys.Rename(catalog.quirks, prefix, rename));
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
  keys.TakeNotes(catalog, prefix, rename, skip);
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
