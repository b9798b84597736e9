// Adds a whole file of torch.save to a ForeignReader, and turns the file's leaves into what
// RankMerge takes. Called by file_reader.cc and deepspeed/zero_reader.cc.
#pragma once

#include <memory>
#include <string>

#include "shardkeep/storage/foreign/torch/rank_merge.h"

namespace shardkeep {

// A file of a checkpoint that is one archive.
struct ArchiveFile {
  // Adds the file `name` to the checkpoint, sets this object's members, and returns the file's
  // pickle.
  absl::StatusOr<pickle::Graph> Open(ForeignReader& checkpoint, const std::string& name);

  // Returns `leaf`, whose tensors lie in this file, as a leaf of `rank`.
  RankLeaf HoldingOf(int rank, TorchLeaf leaf) const;

  int file = 0;
  std::shared_ptr<const TorchArchive> archive;
};

}  // namespace shardkeep
