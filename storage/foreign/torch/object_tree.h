// The leaves of the object that torch.save was given.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "shardkeep/planner/note.h"
#include "shardkeep/storage/foreign/torch/archive.h"

namespace shardkeep {

// How often a pickle's objects may be visited, where one that is shared counts each time. It goes
// by the pickle's size, so that a small one which unfolds without end is refused at once.
inline int64_t MostVisits(const pickle::Graph& graph) {
  return std::min<int64_t>(1'000'000 + 16 * std::ssize(*graph.bytes), pickle::kMostNodes);
}

struct TorchLeaf {
  enum class Kind : uint8_t { kValue, kTensor, kShards, kReference };
  // A box of the whole tensor, and the view that has it.
  struct Part {
    Box box;
    TorchTensor tensor;
  };

  // Makes it a tensor.
  void Hold(TorchTensor tensor);

  Path path;
  Kind kind = Kind::kValue;
  // A serialized Value message.
  std::string value;
  DType dtype = DType::kUInt8;
  Dims shape;
  // One for a tensor. For a ShardedTensor or a DTensor, what the rank that saved it held.
  std::vector<Part> parts;
  // For a reference: the number of the file that torch_xla has put the tensor in.
  int64_t reference = -1;
  bool may_tie = true;
};

struct TorchTree {
  std::vector<TorchLeaf> leaves;
  // From the `_metadata` of each state_dict.
  std::vector<Note> notes;
};

// The paths begin with `base`. An object of an unknown class is an opaque value.
absl::StatusOr<TorchTree> TreeOf(const pickle::Graph& graph, const Path& base);

// Fills in a leaf, and returns true, if the node is a ShardedTensor or a DTensor that can be read.
absl::StatusOr<bool> ReadShards(const pickle::Node& node, TorchLeaf& leaf);

// The serialized value that stands for something that cannot be loaded.
std::string OpaqueValue(std::string_view description);

}  // namespace shardkeep
