// What an export or a conversion takes from its source, and under which names and dtypes. Export
// and Convert check their options with ExportRules, and exporter.cc writes the Selection. The
// Checkpointer and python/binding/calls.cc use the small helpers.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "shardkeep/base/text.h"
#include "shardkeep/dcp/export.h"
#include "shardkeep/dcp/load/source/load_source.h"

namespace shardkeep {

// Returns the format that the extension of `destination` stands for, or `otherwise` if it stands
// for none.
Format FormatOf(const Location& destination, Format otherwise);

// The checked options of an export or a conversion, with the defaults filled in.
struct ExportRules {
  // Returns the rules for `options`, which must outlive the result, or an error if an option is
  // invalid or does not apply to the format. `otherwise` is the format to use if neither the
  // options nor the destination's extension name one.
  static absl::StatusOr<ExportRules> Of(const ExportOptions& options, const Location& destination,
                                        Format otherwise);

  const ExportOptions& options;
  Format format = Format::kNative;
  int64_t max_file_size = 0;
  // The options that must be equal on all ranks, as terms for Operation::Agree.
  NamedValues terms;
};

// A box of an exported tensor that is filled from a box of a source tensor, as when tensors are
// split, joined or transposed for a Hugging Face folder.
struct Excerpt {
  LeafRef source;
  // Where the box starts in the source tensor.
  Dims start;
  // The box in the exported tensor.
  Box box;
  // For each dimension of `box`, the dimension of the source tensor that runs along it. -1 means
  // that there is none, and `box` then has the extent 1 there.
  Dims dims;
};

// The entries that an export writes, and where the data of each comes from. Every rank works out
// the same selection.
struct Selection {
  // Returns what `rules` select from `source`, which must outlive the result. For a foreign format
  // each entry gets one copy: of copies that differ the lowest rank's is taken, and a per-rank
  // value becomes a map by key.
  static absl::StatusOr<Selection> Of(const LoadSource& source, const ExportRules& rules);

  // For a tensor entry of `catalog`: adds the requests that put a range of the elements of `box`,
  // numbered in row-major order, contiguously at `out` in the exported dtype.
  absl::Status RequestElements(int entry, const Box& box, Range elements, std::byte* out,
                               std::vector<ReadRequest>& requests) const;

  // The entries to write, with their exported paths and dtypes. Of gives them the source's layouts.
  Catalog catalog;
  // For each entry of `catalog`, the first copy of the source's leaf that has its data.
  std::vector<LeafRef> origins;
  // The excerpts of each tensor that is not simply one whole source tensor, by entry.
  absl::flat_hash_map<int, std::vector<Excerpt>> excerpts;
  // The catalogs of per-rank subtrees, which `origins` point into.
  std::deque<Catalog> subtrees;
  // The dotted names of the entries whose copies differ.
  std::vector<std::string> differing;
  std::vector<std::string> warnings;
};

// Refuses `replica_check` and `fail_on_differing`, which apply only to an export of live state.
absl::Status CheckForConversion(const ExportOptions& options);

// Refuses a catalog in which a map stands for one object, as the map of a quantized tensor's parts
// does. For formats that hold only flat tensors. `format` is named in the error.
absl::Status RefuseObjectsOfTensors(const Catalog& catalog, Format format);

// Returns whether an entry is one of a Checkpointer's assets: a plain value directly under
// kAssetsKey. Tensors under that key are the user's own.
inline bool IsSavedAsset(const Entry& entry) {
  return entry.kind == EntryKind::kValue && entry.path.size() == 2 && entry.path[0] == kAssetsKey;
}

}  // namespace shardkeep
