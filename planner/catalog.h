// The catalog: what a checkpoint holds and which rank wrote each part, whatever its file format.
// ChooseWriters makes one for a save, and every CheckpointReader has one.
//
// A catalog is also the plan of a save and of a load. In dcp/save/ each rank derives what it writes
// with WritesOf, and in dcp/load/ what it reads with OwnCopy and PiecesToRead.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "shardkeep/planner/dtype.h"
#include "shardkeep/planner/layout.h"
#include "shardkeep/planner/note.h"
#include "shardkeep/planner/path.h"

namespace shardkeep {

// What an entry holds: a tensor, a plain value, or a subtree that each rank saves for itself.
enum class EntryKind : uint8_t { kTensor, kValue, kPerRank };

// The stored copies of an entry. There is one, unless the ranks' contents differ. Entries that are
// laid out alike share one Copies object.
struct Copies {
  // The layout of each copy, ordered by lowest rank. A copy of a value is always whole on one rank.
  std::vector<Layout> layouts;
  // For a per-rank entry, the key by which each copy is loaded. Empty for other entries.
  std::vector<int64_t> keys;
};

// A leaf of the saved state, and where its data is stored.
struct Entry {
  Path path;
  EntryKind kind = EntryKind::kTensor;
  // The element type and the global shape, if the entry is a tensor.
  DType dtype = DType::kUInt8;
  Dims shape;
  // For a tied tensor (one tensor under two paths), the position of the earlier entry under which
  // the data is stored; otherwise -1. Apart from `path` and `holders`, the other fields of a tied
  // entry repeat the earlier entry's.
  int tied_to = -1;
  std::shared_ptr<const Copies> copies;
  // Which declared replicas wrote each shard.
  WriterRule rule;
  // Whether any copy may stand for all, even if the copies differ: the tensor is a module's buffer,
  // or its copies were declared to be replicas.
  bool interchangeable = false;
  // The ranks that had the entry, in increasing order, if every rank had the entry's top-level key
  // but only some had the entry. Otherwise null. Entries with the same holders share one list.
  std::shared_ptr<const std::vector<int>> holders;

  // Returns the size in bytes of one copy of a tensor, or 0 for any other entry.
  int64_t bytes() const { return kind == EntryKind::kTensor ? Volume(shape) * SizeOf(dtype) : 0; }
  // Returns whether ranks that should have held the same contents did not, so that several copies
  // are stored.
  bool differs() const { return kind != EntryKind::kPerRank && copies->layouts.size() > 1; }
};

// Peculiarities of the tool that wrote a checkpoint, for which a load must allow. Most arise only
// in foreign checkpoints.
struct FormatQuirks {
  // Whether only the first few ranks saved. A rank then loads its own copy on any world size.
  bool saves_first_ranks = false;
  // Whether the tool saves nothing for an empty map, as DCP does, so that an empty map in the live
  // state is not reported as missing.
  bool omits_empty_maps = false;
  // Top-level keys that came from files beside the main ones, such as "optimizer" from a Trainer's
  // optimizer.pt. These side parts do not belong to a model that was saved at the root.
  std::vector<std::string> side_parts;
  // A message for each file or folder that looks like a part of the checkpoint and is not read.
  std::vector<std::string> left_out;
  // What is wrong with the first damaged side part, or empty if none is damaged. The other parts
  // can still be loaded.
  std::string damaged_part;
  // Whether the writer has checked that no plain value is pickled, or is opaque (a placeholder for
  // an object that cannot be loaded).
  bool free_of_pickles = false;
  // Whether a state_dict without module notes is known to have had no `_metadata`. If false, the
  // versions of its modules are unknown.
  bool lacks_versions = false;

  // Returns whether `path` starts with one of `side_parts`, and so came from a file beside the main
  // ones, such as a Trainer's optimizer.pt.
  bool IsSidePart(const Path& path) const {
    return !path.empty() && std::ranges::count(side_parts, path[0].name()) > 0;
  }
};

struct Catalog {
  // The number of ranks that the checkpoint is laid out for.
  int world_size = 1;
  std::vector<Entry> entries;
  FormatQuirks quirks;
  std::vector<Note> notes;

  // Returns the entry whose pieces hold the data of `entry`: itself, unless it is tied.
  int StoredAs(int entry) const {
    return entries[entry].tied_to < 0 ? entry : entries[entry].tied_to;
  }
};

// Returns words for an error message: "float32 [2, 3]", "a plain value" or "a per-rank value".
std::string Describe(EntryKind kind, DType dtype, const Dims& shape);
inline std::string Describe(const Entry& entry) {
  return Describe(entry.kind, entry.dtype, entry.shape);
}

// Returns whether the lowest holder's copy of an entry may stand for the others. If it may not, the
// copies could be shards or experts that nobody has marked as such.
bool IsInterchangeable(const Entry& entry);

// Returns the error for tensors whose copies differ and are not interchangeable. `keys` are their
// quoted names.
absl::Status RefuseDiffering(const std::vector<std::string>& keys);

// Checks that the entries' paths form a tree that a state could have. A list that lacks some
// positions is first turned into a map, with the positions as keys.
absl::Status MakeTree(std::vector<Entry>& entries);

// Returns the catalog as a serialized Catalog message, which has each mesh and layout once.
std::string EncodeCatalog(const Catalog& catalog);

// Parses and checks a catalog, so that every number in the result can be trusted: the paths form a
// tree, and every copy tiles its tensor. Returns DataLoss for any other bytes.
absl::StatusOr<Catalog> DecodeCatalog(std::string_view bytes);

// Parses a catalog one entry at a time, for a caller that has no room for all of them. Passes each
// entry and its position to `take`, and returns the catalog without entries. Only single entries
// are checked, and of a tied entry only `path`, `tied_to` and `holders` are set.
absl::StatusOr<Catalog> ScanCatalog(std::string_view bytes,
                                    absl::FunctionRef<absl::Status(int, Entry)> take);

// One piece that a rank writes: a box of a tensor entry, or a value, whose box has no dimensions.
struct Write {
  int entry = 0;
  Box box;
};

// Appends to `writes` the pieces that `rank` writes of `entry`, whose position is `number`.
void AddWrites(const Entry& entry, int number, int rank, std::vector<Write>& writes);
// Returns the pieces that `rank` writes, ordered by entry.
std::vector<Write> WritesOf(const Catalog& catalog, int rank);

// Returns one more than the highest rank that may write. The count can exceed the world size,
// because a conversion to fewer ranks leaves per-rank values with their ranks.
int WriterCount(const Catalog& catalog);

// Returns the position in `entry.copies->layouts` of the copy that `rank` is part of, or -1.
int CopyHeldBy(const Entry& entry, int rank);

// Returns the copy that `rank` may load as its own, or -1 if it must take the lowest rank's.
// `wanted` is the layout that it loads into, or null for a whole tensor or a value.
//
// Copies are never mixed in one tensor: ranks that hold its shards between them get their own copy
// only if that is the same copy for all of them. Declared replicas get different copies only if
// they were saved as different copies.
int OwnCopy(const Entry& entry, int rank, const MeshLayout* wanted);

// Returns the stored pieces, uncut, of copy `copy` that have any element of `wanted`.
inline std::vector<Piece> PiecesToRead(const Entry& entry, int copy, const Box& wanted) {
  return entry.copies->layouts[copy].PiecesTouching(entry.shape, entry.rule, wanted);
}

}  // namespace shardkeep
