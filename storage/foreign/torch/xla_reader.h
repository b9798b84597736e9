// Interprets the files that the ranks of torch_xla's FSDP write, each with a `shard_metadata`.
// Called by file_reader.cc for a file that has that key.
#pragma once

#include <vector>

#include "shardkeep/storage/foreign/torch/object_tree.h"

namespace shardkeep {

// Turns one rank's flat, padded shards into boxes of the model's own tensors, under the model's own
// names. An optimizer's state gets those names too, or becomes an opaque value (a placeholder that
// cannot be loaded) if the file does not tell which parameter each position stands for.
absl::StatusOr<std::vector<TorchLeaf>> UnshardXla(const pickle::Graph& graph,
                                                  std::vector<TorchLeaf> leaves);

}  // namespace shardkeep
