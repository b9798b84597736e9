// Chooses and groups the keys of a checkpoint, and adds their statistics. `shardkeep inspect` and
// the Python package's `inspect` present the result.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardkeep/dcp/tools.h"
#include "shardkeep/storage/checkpoint_reader.h"

namespace shardkeep {

struct InspectScope {
  // Patterns as in LoadOptions::drop. If there are any, only the keys that match one are listed.
  std::vector<std::string> keys;
  // If set, the keys whose dotted names have more parts than this are grouped by those first parts.
  std::optional<int> depth;
  bool stats = false;
};

// The sum of some entries. A tensor that is tied to another adds nothing to the bytes and the
// statistics of a sum that has both.
struct EntryTotals {
  int64_t tensors = 0;
  // Plain values and per-rank entries.
  int64_t values = 0;
  // The bytes of the tensors, and of those in the per-rank entries that Inspection has sized.
  int64_t bytes = 0;
  // Set if statistics were asked for, and an entry has numbers.
  std::optional<Stats> stats;
};

// An entry, or a group of entries.
struct ListedKey {
  std::string key;
  bool is_group = false;
  std::vector<int> entries;
};

struct Inspection {
  // Collective if `scope.stats` is set, and otherwise involves no other rank. Returns NotFound for
  // a pattern that matches no key.
  static absl::StatusOr<Inspection> Of(const Location& location, const InspectScope& scope,
                                       const ToolOptions& options);

  EntryTotals TotalsOf(const std::vector<int>& entries) const;
  // Returns the statistics of each copy, or each inner tensor, of an entry that is not just one
  // tensor. Empty for any other entry.
  std::span<const TensorStats> PartsOf(int entry) const;

  std::unique_ptr<CheckpointReader> checkpoint;
  std::vector<ListedKey> listed;
  // For each entry of the catalog, what StatsOfEntries gives for it if it is listed.
  std::vector<std::vector<TensorStats>> stats;
  // The bytes of all ranks' tensors in each listed per-rank entry. Filled only with a depth, since
  // finding them out opens a file of every rank.
  std::map<int, int64_t> per_rank_bytes;
};

}  // namespace shardkeep
