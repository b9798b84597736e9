// The leaves of the object that torch.save was given.
#pragma once

#include <string>
#include <vector>

#include "shardkeep/planner/path.h"
#include "shardkeep/storage/formats/torch_archive.h"

namespace shardkeep {

// How often one file's objects may be visited. An object that is shared counts each time.
inline constexpr int64_t kMostVisits = 50'000'000;

struct TorchLeaf {
  enum class Kind : uint8_t { kValue, kTensor, kShards };
  // A box of the whole tensor, and the view that has it.
  struct Part {
    Box box;
    TorchTensor tensor;
  };

  Path path;
  Kind kind = Kind::kValue;
  // A serialized Value message.
  std::string value;
  DType dtype = DType::kUInt8;
  Dims shape;
  // One for a tensor. For a ShardedTensor or a DTensor, what the rank that saved it held.
  std::vector<Part> parts;
};

// Their paths begin with `base`. An object of an unknown class is a value that only names it.
absl::StatusOr<std::vector<TorchLeaf>> LeavesOf(const pickle::Node& root, const Path& base);

// Fills in a leaf, and returns true, if the node is a ShardedTensor or a DTensor that can be read.
absl::StatusOr<bool> ReadShards(const pickle::Node& node, TorchLeaf& leaf);

// The serialized value that stands for something that cannot be loaded.
std::string OpaqueValue(std::string_view description);

}  // namespace shardkeep
