// The keys of a catalog as a load sees them, after its `prefix` and `rename`, and their lookup by
// path or by dotted name. SavedSubtree, exports, Diff and dcp/run/foreign_resume.cc find entries
// through SavedKeys.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/catalog.h"
#include "shardkeep/planner/path_tree.h"

namespace shardkeep {

// Entries are identified by their positions in the catalog. Not thread-safe.
class SavedKeys {
 public:
  using Renames = std::vector<std::pair<std::string, std::string>>;

  // What Match returns for a path that no entry matches, and for a path whose dotted name fits
  // several entries or is shared with another wanted path.
  static constexpr int kAbsent = -1;
  static constexpr int kAmbiguous = -2;

  // Returns the keys of `catalog`, which must outlive the result. Refuses a prefix that selects
  // nothing, and renames that give two keys one path. `skip`, which may be null, is given each path
  // after renaming, and returns whether to hide the key.
  static absl::StatusOr<SavedKeys> Make(const Catalog& catalog, const std::string& prefix = "",
                                        const Renames& rename = {},
                                        const std::function<bool(const Path&)>& skip = nullptr);

  // Returns the saved name of each rename that matches no key.
  const std::vector<std::string>& idle_renames() const { return idle_renames_; }

  // Returns the catalog's notes under their renamed paths, without the hidden ones.
  const std::vector<Note>& notes() const { return notes_; }
  // Returns the notes at and under the dotted name of `path`, with their paths relative to it.
  std::vector<Note> NotesUnder(const Path& path) const;

  // Returns the path of an entry after the prefix and renames. Returns null if the entry is hidden,
  // lies outside the prefix, or has lost its place to a renamed key.
  const Path* PathOf(int entry) const { return paths_[entry]; }

  // Returns whether some saved path starts with exactly the keys of `path`. Dotted names are not
  // compared.
  bool HasNode(const Path& path) const { return tree_.Find(path) != PathTree::kNone; }

  // Returns, for each wanted path, its entry, kAbsent or kAmbiguous. Equal paths are paired first.
  // The remaining paths and entries are then paired by dotted name, so that {"a", "b"} finds
  // {"a.b"}. A path that leads to a saved subtree gets kAbsent.
  std::vector<int> Match(const std::vector<const Path*>& wanted);

  // An entry of a subtree, with its path relative to the root of that subtree.
  struct Below {
    int entry = 0;
    Path rest;
  };
  // Returns the entries at and under `path`. If no saved path starts with those keys, looks under
  // the dotted name of `path` instead.
  std::vector<Below> Subtree(const Path& path);
  // Returns the entries at and under a dotted name, in the catalog's order.
  std::vector<Below> SubtreeNamed(const std::string& name);

 private:
  using Named = std::pair<std::string, int>;

  SavedKeys() = default;
  absl::Status Rename(const FormatQuirks& quirks, const std::string& prefix, const Renames& rename);
  void TakeNotes(const Catalog& catalog, const std::string& prefix, const Renames& rename,
                 const std::function<bool(const Path&)>& skip);
  // Returns the first item of `names_` that does not sort before `name`.
  std::vector<Named>::const_iterator Seek(const std::string& name);

  // For each entry, what PathOf returns.
  std::vector<const Path*> paths_;
  // Owns the paths that `paths_` points to if there is a prefix or a rename.
  std::vector<Path> changed_;
  std::vector<std::string> idle_renames_;
  std::vector<Note> notes_;
  PathTree tree_;
  // The dotted name and the entry of each visible key, sorted. Seek fills the list on first use.
  std::vector<Named> names_;
};

// Returns the message for a `name` from SavedKeys::idle_renames. A load warns with it, and an
// export fails with it.
std::string DescribeIdleRename(const std::string& name);

}  // namespace shardkeep
