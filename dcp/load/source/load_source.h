// What a load takes its data from, as far as planning needs to know it.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/dcp/load/source/leaf_ref.h"

namespace shardkeep {

// Whether an entry is a plain value that tells an object how to lay its state out: the groups of a
// torch optimizer, whose `param_names` say which parameter each position stands for.
bool IsParamGroups(const Entry& entry);

// By entry and copy: the encoded catalogs of per-rank entries' subtrees, and the encoded values
// that are telling. One that is damaged fails only a load that needs it.
using Subtrees = std::map<std::pair<int, int>, absl::StatusOr<std::string>>;

class LoadSource {
 public:
  // A checkpoint that this rank can read.
  explicit LoadSource(CheckpointReader& checkpoint)
      : catalog_(&checkpoint.catalog()), checkpoint_(&checkpoint) {}

  // Collective. Data that only some ranks have: each passes the subtrees that it knows.
  static absl::StatusOr<LoadSource> Remote(Operation& operation, const Catalog& catalog,
                                           const Subtrees& known);

  const Catalog& catalog() const { return *catalog_; }
  // Null if it is remote. Requests then have names and no extents.
  CheckpointReader* checkpoint() const { return checkpoint_; }

  LeafRef At(int entry, int copy) const {
    return {checkpoint_, catalog_, entry, copy, 0, &catalog_->entries[entry]};
  }
  absl::StatusOr<Catalog> SubtreeOf(const LeafRef& holder) const;
  // A value that is telling. None if it lies within a per-rank entry of a remote origin.
  absl::StatusOr<State> Tell(const LeafRef& value) const;

 private:
  explicit LoadSource(const Catalog& catalog) : catalog_(&catalog) {}

  const Catalog* catalog_;
  CheckpointReader* checkpoint_ = nullptr;
  // Most ranks have subtrees of the same structure, so each is kept once.
  std::vector<absl::StatusOr<std::string>> distinct_;
  std::map<std::pair<int, int>, int64_t> subtrees_;
};

// Collective. Gives every rank the catalog that rank 0 passes; the others pass null. On rank 0 the
// result is empty, since it has its own.
absl::StatusOr<Catalog> ShareCatalog(Operation& operation, const Catalog* catalog);

// Reads all the subtrees and telling values of a checkpoint.
absl::StatusOr<Subtrees> ReadSubtrees(CheckpointReader& checkpoint, Workers& workers);

}  // namespace shardkeep
