// The load's source, as far as planning needs to know it: the catalog, the catalogs of per-rank
// subtrees, and the param-group values. load.cc, convert.cc and LiveState make a LoadSource, and
// the matcher and exports plan from it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/load/source/leaf_ref.h"

namespace shardkeep {

// Returns whether an entry is a "param-group value": a plain value under the key `param_groups` or
// `param_names`. A torch optimizer needs these values before it can lay out its state, because they
// say which parameter each position stands for.
bool IsParamGroups(const Entry& entry);

// The data besides the catalog that planning may need, by entry and copy: the encoded catalog of
// each per-rank subtree, and each encoded param-group value. One that is damaged is stored as its
// error, and fails only a load that needs it.
using Subtrees = std::map<std::pair<int, int>, absl::StatusOr<std::string>>;

// Returns whether Subtrees lists an entry: it is a per-rank entry or a param-group value.
bool IsSharedAhead(const Entry& entry);

// A LoadSource refers to its checkpoint or catalog, which must outlive it.
class LoadSource {
 public:
  // Makes the source for a checkpoint that this rank can read.
  explicit LoadSource(CheckpointReader& checkpoint)
      : catalog_(&checkpoint.catalog()), checkpoint_(&checkpoint) {}

  // Collective. Returns a "remote" source, whose data only some ranks have and which arrives in an
  // exchange. Each rank passes in `known` the subtree catalogs and param-group values that it has,
  // and every rank gets them all.
  static absl::StatusOr<LoadSource> Remote(Operation& operation, const Catalog& catalog,
                                           const Subtrees& known);

  const Catalog& catalog() const { return *catalog_; }
  // Returns the checkpoint, or null for a remote source, whose requests name their data and have no
  // extents.
  CheckpointReader* checkpoint() const { return checkpoint_; }

  LeafRef At(int entry, int copy) const {
    return {checkpoint_, catalog_, entry, copy, 0, &catalog_->entries[entry]};
  }
  // Returns the catalog of the subtree of `holder`, which is a copy of a per-rank entry.
  absl::StatusOr<Catalog> SubtreeOf(const LeafRef& holder) const;
  // Returns a param-group value at once, and reads it on this thread if the source is a checkpoint.
  // Returns None for a value within a per-rank entry of a remote source.
  absl::StatusOr<State> Tell(const LeafRef& value) const;

 private:
  explicit LoadSource(const Catalog& catalog) : catalog_(&catalog) {}

  const Catalog* catalog_;
  CheckpointReader* checkpoint_ = nullptr;
  // For a remote source, the distinct encodings in all ranks' Subtrees. Most ranks have subtrees of
  // the same structure, so each encoding is kept once.
  std::vector<absl::StatusOr<std::string>> distinct_;
  // The position in `distinct_` of each encoding, by entry and copy.
  std::map<std::pair<int, int>, int64_t> subtrees_;
};

// Collective. Sends rank 0's `catalog` to the other ranks, whose own argument is ignored and may be
// null. Returns the catalog on those ranks, and an empty one on rank 0, which has its own.
absl::StatusOr<Catalog> ShareCatalog(Operation& operation, const Catalog* catalog);

// Reads all the per-rank catalogs and param-group values of a checkpoint, on the worker threads.
// Damage is recorded in the result, and any other error is returned. `is_wanted` may narrow them
// down, by the rank that wrote them.
absl::StatusOr<Subtrees> ReadSubtrees(CheckpointReader& checkpoint, Workers& workers,
                                      const std::function<bool(int writer)>& is_wanted = nullptr);

}  // namespace shardkeep
