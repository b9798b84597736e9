#include "shardkeep/dcp/tools/inspection.h"

#include <algorithm>
#include <atomic>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "shardkeep/base/parallel.h"
#include "shardkeep/dcp/load/match/key_rules.h"
#include "shardkeep/dcp/load/source/leaf_ref.h"
#include "shardkeep/dcp/load/source/open_checkpoints.h"
#include "shardkeep/dcp/tools/stats.h"
#include "shardkeep/storage/run/open_checkpoint.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

// Returns the length of the first `depth` parts of a dotted name, or npos if it has no more.
size_t LengthAtDepth(const std::string& name, int depth) {
  size_t end = name.find('.');
  while (--depth > 0 && end != std::string::npos) end = name.find('.', end + 1);
  return end;
}

absl::StatusOr<std::vector<ListedKey>> ListKeys(const Catalog& catalog, const InspectScope& scope) {
  std::vector<ListedKey> listed;
  absl::flat_hash_map<std::string, size_t> groups;
  std::vector<bool> has_matched(scope.keys.size());
  for (int e = 0; e < std::ssize(catalog.entries); ++e) {
    std::string name = Dotted(catalog.entries[e].path);
    bool is_wanted = scope.keys.empty();
    for (size_t k = 0; k < scope.keys.size(); ++k) {
      if (MatchesPattern(name, scope.keys[k])) has_matched[k] = is_wanted = true;
    }
    if (!is_wanted) continue;
    const size_t length = scope.depth ? LengthAtDepth(name, *scope.depth) : std::string::npos;
    if (length == std::string::npos) {
      listed.push_back({std::move(name), false, {e}});
      continue;
    }
    name.resize(length);
    const auto [group, is_new] = groups.try_emplace(name, listed.size());
    if (is_new) listed.push_back({std::move(name), true});
    listed[group->second].entries.push_back(e);
  }
  const auto unmatched = std::ranges::find(has_matched, false);
  if (unmatched == has_matched.end()) return listed;
  return absl::NotFoundError(absl::StrCat("no key matches ",
                                          Quoted(scope.keys[unmatched - has_matched.begin()]),
                                          ". A pattern must match a whole key, as '*.bias' does"));
}

absl::Status SizePerRank(CheckpointReader& checkpoint, Inspection& inspection) {
  const int at_once = RequestsAtOnce(checkpoint.summary().folder.store());
  for (const ListedKey& key : inspection.listed) {
    for (const int e : key.entries) {
      const Entry& entry = checkpoint.catalog().entries[e];
      if (entry.kind != EntryKind::kPerRank) continue;
      std::atomic<int64_t> bytes = 0;
      const auto add = [&](int64_t copy) -> absl::Status {
        SK_ASSIGN_OR_RETURN(const Catalog subtree,
                            LeafRef::Of(checkpoint, e, static_cast<int>(copy)).ReadSubtree());
        for (const Entry& leaf : subtree.entries) bytes += leaf.tied_to < 0 ? leaf.bytes() : 0;
        return absl::OkStatus();
      };
      SK_RETURN_IF_ERROR(InParallel(std::ssize(entry.copies->layouts), at_once, add));
      inspection.per_rank_bytes[e] = bytes;
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Inspection> Inspection::Of(const Location& location, const InspectScope& scope,
                                          const ToolOptions& options) {
  const auto list = [&](CheckpointReader& checkpoint) -> absl::StatusOr<Inspection> {
    const Catalog& catalog = checkpoint.catalog();
    if (scope.depth.value_or(1) < 1)
      return absl::InvalidArgumentError("the depth must be at least 1");
    Inspection made;
    SK_ASSIGN_OR_RETURN(made.listed, ListKeys(catalog, scope));
    made.stats.resize(catalog.entries.size());
    if (scope.depth) SK_RETURN_IF_ERROR(SizePerRank(checkpoint, made));
    return made;
  };
  if (!scope.stats) {
    SK_ASSIGN_OR_RETURN(auto checkpoint, OpenCheckpoint(location));
    SK_ASSIGN_OR_RETURN(Inspection inspection, list(*checkpoint));
    inspection.checkpoint = std::move(checkpoint);
    return inspection;
  }
  Inspection inspection;
  const auto inspect = [&](Operation& operation, Checkpoints& checkpoints) -> absl::Status {
    SK_ASSIGN_OR_RETURN(inspection,
                        operation.WorkWithResult([&] { return list(*checkpoints[0]); }));
    std::vector<int> entries;
    for (const ListedKey& key : inspection.listed)
      std::ranges::copy(key.entries, std::back_inserter(entries));
    std::ranges::sort(entries);
    SK_ASSIGN_OR_RETURN(auto stats, StatsOfEntries(operation, *checkpoints[0], entries));
    for (size_t i = 0; i < entries.size(); ++i) inspection.stats[entries[i]] = std::move(stats[i]);
    inspection.checkpoint = std::move(checkpoints[0]);
    return absl::OkStatus();
  };
  const ReadingCall call{"StatsOf", {location}, {{"the keys", absl::StrJoin(scope.keys, ", ")}}};
  SK_RETURN_IF_ERROR(call.Run(options.comm, options.run, inspect));
  return inspection;
}

EntryTotals Inspection::TotalsOf(const std::vector<int>& entries) const {
  const Catalog& catalog = checkpoint->catalog();
  EntryTotals totals;
  absl::flat_hash_set<int> stored;
  for (const int e : entries) {
    ++(catalog.entries[e].kind == EntryKind::kTensor ? totals.tensors : totals.values);
    if (!stored.insert(catalog.StoredAs(e)).second) continue;
    totals.bytes += per_rank_bytes.contains(e) ? per_rank_bytes.at(e) : catalog.entries[e].bytes();
    for (const TensorStats& tensor : stats[e]) {
      if (!totals.stats) totals.stats.emplace();
      totals.stats->Add(tensor.stats);
    }
  }
  return totals;
}

std::span<const TensorStats> Inspection::PartsOf(int entry) const {
  const Entry& described = checkpoint->catalog().entries[entry];
  if (described.kind == EntryKind::kTensor && !described.differs()) return {};
  return stats[entry];
}

absl::StatusOr<std::vector<TensorStats>> StatsOf(const Location& location,
                                                 const std::vector<std::string>& keys,
                                                 const ToolOptions& options) {
  SK_ASSIGN_OR_RETURN(Inspection inspection,
                      Inspection::Of(location, {.keys = keys, .stats = true}, options));
  std::vector<TensorStats> all;
  for (std::vector<TensorStats>& some : inspection.stats)
    std::ranges::move(some, std::back_inserter(all));
  return all;
}

}  // namespace shardkeep
