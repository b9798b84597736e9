// Turns the parsed pickle of a torch.save archive into a list of leaves: tensors, shards and plain
// values, each with its path. Called by the readers in this folder and in deepspeed/.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "shardkeep/planner/note.h"
#include "shardkeep/storage/foreign/torch/archive.h"

namespace shardkeep {

// Returns how many visits a walk over the graph may make, where a shared object counts each time
// that it is reached. The limit grows with the pickle's size, so that a small pickle which expands
// without end is refused at once.
inline int64_t MostVisits(const pickle::Graph& graph) {
  return std::min<int64_t>(1'000'000 + 16 * std::ssize(*graph.bytes), pickle::kMostNodes);
}

// One leaf of a saved object, as a single archive has it.
struct TorchLeaf {
  // kTensor is a whole tensor, and kShards is one rank's share of a sharded tensor. kReference is
  // torch_xla's placeholder for a tensor in another file.
  enum class Kind : uint8_t { kValue, kTensor, kShards, kReference };
  // A box of the whole tensor, and the stored view that has the box's elements.
  struct Part {
    Box box;
    TorchTensor tensor;
  };

  // Makes this leaf a kTensor whose only part is all of `tensor`.
  void Hold(TorchTensor tensor);
  // Adds a part for each box that the one-dimensional tensor `flat` has of this leaf's `shape`.
  // `held` is the range of `flat`, counted from the leaf's first element, and may reach beyond the
  // leaf on both sides.
  void AddFlatParts(const TorchTensor& flat, Range held);

  Path path;
  Kind kind = Kind::kValue;
  // For kValue: the serialized Value message.
  std::string value;
  DType dtype = DType::kUInt8;
  Dims shape;
  // For kTensor: one part. For kShards: the parts that the saving rank held, which may be none.
  std::vector<Part> parts;
  // For kReference: the number of the file that torch_xla has put the tensor in.
  int64_t reference = -1;
  // Whether the leaf is tied to other leaves that are the same view of the same storage.
  bool may_tie = true;
};

struct TorchTree {
  std::vector<TorchLeaf> leaves;
  // The module notes, from the `_metadata` of each state_dict.
  std::vector<Note> notes;
};

// Returns the leaves and notes of the pickled object, with paths that begin with `base`. An object
// of an unknown class becomes an opaque value: see OpaqueValue.
absl::StatusOr<TorchTree> TreeOf(const pickle::Graph& graph, const Path& base);

// If `node` is a ShardedTensor or a DTensor that can be read, makes `leaf` its shards and returns
// true. For any other node, returns false and leaves `leaf` alone. Defined in sharded_tensors.cc.
absl::StatusOr<bool> ReadShards(const pickle::Node& node, TorchLeaf& leaf);

// Returns a serialized opaque value: a placeholder for something that cannot be loaded, with a
// description for messages and listings.
std::string OpaqueValue(std::string_view description);

}  // namespace shardkeep
