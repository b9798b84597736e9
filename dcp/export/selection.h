// What an export or a conversion takes from its origin, and under which names and dtypes.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/export.h"
#include "shardkeep/dcp/load/source/load_source.h"

namespace shardkeep {

// The format that the extension of a path stands for, if any.
Format FormatOf(const Location& destination, Format otherwise);

// The options as all ranks must give them, with the defaults filled in.
struct ExportRules {
  // An error if an option is invalid, or does not apply to the format.
  static absl::StatusOr<ExportRules> Of(const ExportOptions& options, const Location& destination,
                                        Format otherwise);

  const ExportOptions& options;
  Format format = Format::kNative;
  int64_t max_file_size = 0;
  // As for Operation::Agree.
  NamedValues terms;
};

// A box of an exported tensor that comes from a box of one of the origin's.
struct Excerpt {
  LeafRef source;
  // Where the origin's box starts.
  Dims start;
  Box box;
  // For each dimension of `box`, the origin's that runs along it, or -1 if its extent is 1.
  Dims dims;
};

// The same on every rank.
struct Selection {
  // For other formats than ours, each entry gets one copy: the lowest rank's of those that differ,
  // while a per-rank value becomes a map by key.
  static absl::StatusOr<Selection> Of(const LoadSource& source, const ExportRules& rules);

  // For a tensor entry: adds the requests that put these `elements` of `box`, in row-major order,
  // at `out`.
  absl::Status RequestElements(int entry, const Box& box, Range elements, std::byte* out,
                               std::vector<ReadRequest>& requests) const;

  // With the origin's layouts.
  Catalog catalog;
  // For each entry, its first copy.
  std::vector<LeafRef> origins;
  // By entry, for the tensors that are not one of the origin's as it is.
  absl::flat_hash_map<int, std::vector<Excerpt>> excerpts;
  // What the origins of per-rank values point into.
  std::deque<Catalog> subtrees;
  // The dotted names of the entries whose copies differ.
  std::vector<std::string> differing;
  std::vector<std::string> warnings;
};

// Refuses the options that only a live state has a use for.
absl::Status CheckForConversion(const ExportOptions& options);

// For a format of flat tensors: refuses a map that stands for one object, as a quantized tensor's
// does.
absl::Status RefuseObjectsOfTensors(const Catalog& catalog, Format format);

// Whether an entry is one of a Checkpointer's assets. Tensors under that key are the user's own.
inline bool IsSavedAsset(const Entry& entry) {
  return entry.kind == EntryKind::kValue && entry.path.size() == 2 && entry.path[0] == kAssetsKey;
}

}  // namespace shardkeep
