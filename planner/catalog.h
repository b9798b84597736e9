// What a checkpoint holds and which rank wrote each part, whatever its file format.
//
// A catalog is also the plan of a save and of a load: each rank derives what it writes with
// WritesOf, and what it reads with OwnCopy and PiecesToRead.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/dtype.h"
#include "shardkeep/planner/layout.h"
#include "shardkeep/planner/note.h"
#include "shardkeep/planner/path.h"

namespace shardkeep {

enum class EntryKind : uint8_t { kTensor, kValue, kPerRank };

// The stored copies of an entry: one, unless the ranks' contents differ. Entries share these.
struct Copies {
  // Ordered by lowest rank. Values are always whole on one rank.
  std::vector<Layout> layouts;
  // For per-rank entries, the key of each copy.
  std::vector<int64_t> keys;
};

// A leaf of the state tree.
struct Entry {
  Path path;
  EntryKind kind = EntryKind::kTensor;
  DType dtype = DType::kUInt8;
  Dims shape;
  // For a tied tensor, the earlier entry under which the data is stored; otherwise -1. The other
  // fields repeat that entry's.
  int tied_to = -1;
  std::shared_ptr<const Copies> copies;
  WriterRule rule;
  // Whether any copy may stand for all, though they differ: the tensor is a module's buffer, or its
  // copies were declared to be replicas.
  bool interchangeable = false;
  // The ranks that had the entry, in increasing order, if the others had its top-level key without
  // it. Otherwise null. Entries share these.
  std::shared_ptr<const std::vector<int>> holders;

  // The size of one copy of a tensor.
  int64_t bytes() const { return kind == EntryKind::kTensor ? Volume(shape) * SizeOf(dtype) : 0; }
  bool differs() const { return kind != EntryKind::kPerRank && copies->layouts.size() > 1; }
};

// What a load must allow for in another tool's checkpoint.
struct Habits {
  // Only the first few ranks saved, so a rank's copy is its own on any world size.
  bool saves_first_ranks = false;
  bool omits_empty_maps = false;
  // Top-level keys that came from files beside the main ones, such as "optimizer" from a Trainer's
  // optimizer.pt. They are no part of a model that was saved at the root.
  std::vector<std::string> side_parts;
  // A sentence for each file or folder that looks like a part and is not read.
  std::vector<std::string> left_out;
  // What is wrong with the first side part that is damaged. The other parts can still be loaded.
  std::string damaged_part;
  // Whether the writer has checked that no plain value is pickled or opaque.
  bool free_of_pickles = false;
  // Whether a state_dict without notes had no `_metadata`. Otherwise its versions are unknown.
  bool lacks_versions = false;

  bool IsSidePart(const Path& path) const {
    return !side_parts.empty() && !path.empty() &&
           std::ranges::count(side_parts, path[0].name()) > 0;
  }
};

struct Catalog {
  int world_size = 1;
  std::vector<Entry> entries;
  Habits habits;
  std::vector<Note> notes;

  // The entry whose pieces hold the data of `entry`.
  int StoredAs(int entry) const {
    return entries[entry].tied_to < 0 ? entry : entries[entry].tied_to;
  }
};

// "float32 [2, 3]", "a plain value" or "a per-rank value".
std::string Describe(EntryKind kind, DType dtype, const Dims& shape);
inline std::string Describe(const Entry& entry) {
  return Describe(entry.kind, entry.dtype, entry.shape);
}

// Whether the lowest holder's copy of an entry may stand for the others. If it may not, the copies
// could be shards or experts that nobody has marked as such.
bool IsInterchangeable(const Entry& entry);

// The error for tensors, by their quoted names, whose copies differ and are not interchangeable.
absl::Status RefuseDiffering(const std::vector<std::string>& keys);

// Checks that the paths are those of some state. A list that lacks items becomes a map by position.
absl::Status MakeTree(std::vector<Entry>& entries);

// The serialized form, which has each mesh and layout once.
std::string EncodeCatalog(const Catalog& catalog);

// Parses and checks a catalog, so that every number in the result can be trusted: the paths form a
// tree, and every copy tiles its tensor. Anything else is DataLoss.
absl::StatusOr<Catalog> DecodeCatalog(std::string_view bytes);

// A box of a tensor, or, with no dimensions, a value.
struct Write {
  int entry = 0;
  Box box;
};

// What `rank` writes, ordered by entry.
std::vector<Write> WritesOf(const Catalog& catalog, int rank);

// One more than the highest rank that may write. A conversion leaves per-rank values with their
// ranks, even beyond the world size.
int WriterCount(const Catalog& catalog);

// The position of the copy that `rank` holds, or -1.
int CopyHeldBy(const Entry& entry, int rank);

// The copy that `rank` may load as its own, or -1 if it must take the lowest rank's. `wanted` is
// the layout that it loads into, or null for a whole tensor or a value. Ranks that make up one
// tensor between them get their own copy only if it is the same one, so that copies are never
// mixed. Declared replicas get different copies only if they were saved as such.
int OwnCopy(const Entry& entry, int rank, const MeshLayout* wanted);

// The stored pieces of a copy that have any element of `wanted`.
inline std::vector<Piece> PiecesToRead(const Entry& entry, int copy, const Box& wanted) {
  return entry.copies->layouts[copy].PiecesTouching(entry.shape, entry.rule, wanted);
}

}  // namespace shardkeep
