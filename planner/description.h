// The description that a rank gives of its state before a save: paths, shapes and layouts, but no
// data. dcp/save/save_plan.cc makes one on each rank with DescribeLeaves, and Survey::Merge joins
// them on rank 0.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/planner/catalog.h"

namespace shardkeep {

// A leaf of one rank's state.
struct LeafSpec {
  Path path;
  EntryKind kind = EntryKind::kTensor;

  // The element type and the global shape, if the leaf is a tensor.
  DType dtype = DType::kUInt8;
  Dims shape;
  // The tensor's layout if it is sharded or replicated on a mesh; otherwise null. Not owned.
  const MeshLayout* on_mesh = nullptr;
  // This rank's non-empty boxes, if the tensor is in parts that no mesh describes.
  std::optional<std::vector<Box>> boxes;
  // The position of the earlier leaf that is the same tensor, or -1.
  int tied_to = -1;
  // Whether the tensor is a module's buffer.
  bool is_buffer = false;

  // Whether any part of a plain or per-rank value is pickled or opaque.
  bool has_pickles = false;
  // Whether the value is an empty map or list. Such a leaf is dropped if another rank has entries
  // under its path.
  bool empty_container = false;

  // The key under which a per-rank value is saved. Without one, the key is the rank.
  std::optional<int64_t> key;
};

// One rank's description, as two serialized messages of proto/calls.proto.
struct Description {
  // The part that has the same bytes on all ranks with the same keys and mesh layouts, so that only
  // one of those ranks needs to send it.
  std::string common;
  // The part that is this rank's own: its irregular boxes and per-rank keys. Usually empty.
  std::string particulars;
};

Description DescribeLeaves(const std::vector<LeafSpec>& leaves,
                           const std::vector<Note>& notes = {});

// One payload for each rank, with equal payloads kept once. Ranks with equal payloads are a group.
template <typename T>
struct Grouped {
  // Each group's payload, in the order of the groups' lowest ranks.
  std::vector<T> distinct;
  // For each rank, the position of its payload in `distinct`.
  std::vector<int> group_of;
};

}  // namespace shardkeep
