// Merges the leaves that each rank saved in its own file into the entries of one checkpoint. Called
// by file_reader.cc, dcp_reader.cc and deepspeed/zero_reader.cc.
#pragma once

#include <string>
#include <vector>

#include "shardkeep/planner/path_tree.h"
#include "shardkeep/storage/foreign/foreign_reader.h"
#include "shardkeep/storage/foreign/torch/copy_comparison.h"
#include "shardkeep/storage/foreign/torch/object_tree.h"

namespace shardkeep {

// What one rank has under one key.
struct RankLeaf {
  // One stored box of a tensor.
  struct Part {
    ForeignReader::Shard shard;
    // The view's fingerprint, which may be left empty. It saves the reads that would tell equal
    // copies from different ones.
    ViewFingerprint print;
    // A string that is equal for the same view of the same storage. Empty if the part must not be
    // tied to another.
    std::string identity;
  };

  int rank = 0;
  // The leaf's path, kind, dtype, shape and value. `leaf.parts` is ignored in favour of `parts`.
  TorchLeaf leaf;
  std::vector<Part> parts;
};

// Collects the ranks' leaves by key. Plain values and whole tensors that differ are kept as a copy
// for each rank. A key becomes an opaque value (a placeholder that is listed but cannot be loaded)
// if the ranks have different shapes under it, or shards of the same box that are known to differ.
class RankMerge {
 public:
  // Adds what one rank has under one key. The ranks must be added in rising order.
  void Add(RankLeaf holding);
  // Adds an entry for each key to the checkpoint. It uses up the added leaves, so call it only
  // once.
  absl::Status MoveTo(ForeignReader& checkpoint);

 private:
  PathTree tree_;
  // Each rank's leaf for each key, by the key's `leaf` number in `tree_`.
  std::vector<std::vector<RankLeaf>> keys_;
};

}  // namespace shardkeep
