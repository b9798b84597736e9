// Making one tree of the leaves that each rank saved by itself.
#pragma once

#include <string>
#include <vector>

#include "shardkeep/planner/path_tree.h"
#include "shardkeep/storage/foreign/foreign_reader.h"
#include "shardkeep/storage/foreign/torch/copy_comparison.h"
#include "shardkeep/storage/foreign/torch/object_tree.h"

namespace shardkeep {

// What one rank has under one key.
struct Holding {
  struct Part {
    ForeignReader::Shard shard;
    // It may be left empty. It saves the reads that would tell equal copies from others.
    ViewPrint print;
    // Equal for one view of one storage. Empty if there can be no tie.
    std::string identity;
  };

  int rank = 0;
  // Its parts are not looked at.
  TorchLeaf leaf;
  std::vector<Part> parts;
};

// Values and whole tensors that differ are kept for each rank. A key is opaque if the ranks
// have other shapes under it, or shards of one box that are known to differ.
class RankMerge {
 public:
  // In the order of the ranks.
  void Add(Holding holding);
  absl::Status MoveTo(ForeignReader& checkpoint);

 private:
  PathTree tree_;
  std::vector<std::vector<Holding>> keys_;
};

}  // namespace shardkeep
