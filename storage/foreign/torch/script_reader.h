// Interprets a TorchScript archive, which torch.jit.save and LibTorch's torch::save write. The
// archive's pickle is a tree of module objects. Called by file_reader.cc.
#pragma once

#include "shardkeep/storage/foreign/torch/object_tree.h"

namespace shardkeep {

// The top-level key of what a scripted module holds beyond its state_dict.
inline constexpr char kScriptPart[] = "torchscript";

// Returns the archive's leaves, with paths that begin with `base`. Parameters, buffers and whatever
// a C++ program wrote into an OutputArchive get dotted names. A LibTorch optimizer gets the layout
// of a Python optimizer's state_dict. If `base` is empty, a scripted module's other attributes and
// its constants go under kScriptPart. `graph` is the archive's pickle, and gets a new root.
absl::StatusOr<TorchTree> ScriptTreeOf(const TorchArchive& archive, ReadFile& file,
                                       pickle::Graph& graph, const Path& base);

}  // namespace shardkeep
