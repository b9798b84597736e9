// The keys of a catalog, as a load sees them after its prefix and renames.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/catalog.h"
#include "shardkeep/planner/path_tree.h"

namespace shardkeep {

// Not thread-safe.
class SavedKeys {
 public:
  using Renames = std::vector<std::pair<std::string, std::string>>;

  static constexpr int kAbsent = -1;
  static constexpr int kAmbiguous = -2;

  // Refuses a prefix that selects nothing, and renames that give two keys one path. `skip`, which
  // may be null, hides keys by their new paths.
  static absl::StatusOr<SavedKeys> Make(const Catalog& catalog, const std::string& prefix = "",
                                        const Renames& rename = {},
                                        const std::function<bool(const Path&)>& skip = nullptr);

  // The saved names of the renames that match no key.
  const std::vector<std::string>& idle_renames() const { return idle_renames_; }

  // The catalog's notes under their new paths, without those that are hidden.
  const std::vector<Note>& notes() const { return notes_; }
  // Those at and under the dotted name of a path, with what remains of their paths.
  std::vector<Note> NotesUnder(const Path& path) const;

  // Null for an entry that is hidden, or outside the prefix.
  const Path* PathOf(int entry) const { return paths_[entry]; }

  // Whether some saved path starts with these very keys.
  bool HasNode(const Path& path) const { return tree_.Find(path) != PathTree::kNone; }

  // The entry for each wanted path: the one with that very path, or else, of the entries and paths
  // that are left, the one with its dotted name. A path that leads to a saved subtree has none.
  std::vector<int> Match(const std::vector<const Path*>& wanted);

  struct Below {
    int entry = 0;
    Path rest;
  };
  // The entries at and under a path or, if no saved path starts that way, under its dotted name.
  std::vector<Below> Subtree(const Path& path);
  std::vector<Below> SubtreeNamed(const std::string& name);

 private:
  using Named = std::pair<std::string, int>;

  SavedKeys() = default;
  absl::Status Rename(const FormatQuirks& quirks, const std::string& prefix, const Renames& rename);
  void TakeNotes(const Catalog& catalog, const std::string& prefix, const Renames& rename,
                 const std::function<bool(const Path&)>& skip);
  // The first of names_ that is not before `name`.
  std::vector<Named>::const_iterator Seek(const std::string& name);

  std::vector<const Path*> paths_;
  // The paths that differ from the catalog's.
  std::vector<Path> changed_;
  std::vector<std::string> idle_renames_;
  std::vector<Note> notes_;
  PathTree tree_;
  // Sorted. Made when first needed.
  std::vector<Named> names_;
};

}  // namespace shardkeep
