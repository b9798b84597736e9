// What an export or a conversion takes from its origin, and under which names and dtypes.
#pragma once

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "shardkeep/dcp/engine/origin.h"
#include "shardkeep/dcp/export.h"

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
  std::vector<std::pair<std::string, std::string>> terms;
};

// The same on every rank.
struct Selection {
  // For other formats than ours, each entry gets one copy: the lowest rank's of those that differ,
  // while a per-rank value becomes a map by key.
  static absl::StatusOr<Selection> Of(const Origin& origin, const ExportRules& rules);

  // With the origin's layouts.
  Catalog catalog;
  // For each entry, its first copy.
  std::vector<Stored> origins;
  // What those of per-rank values point into.
  std::deque<Catalog> subtrees;
  // The dotted names of the entries whose copies differ.
  std::vector<std::string> differing;
  std::vector<std::string> warnings;
};

// For keys whose copies differ, if only one is written.
void WarnOfDropped(const std::vector<std::string>& keys, std::vector<std::string>& warnings);

// Refuses the options that only a live state has a use for.
absl::Status CheckForConversion(const ExportOptions& options);

// Whether an entry is one of a Checkpointer's assets. Tensors under that key are the user's own.
inline bool IsSavedAsset(const Entry& entry) {
  return entry.kind == EntryKind::kValue && entry.path.size() == 2 && entry.path[0] == kAssetsKey;
}

}  // namespace shardkeep
