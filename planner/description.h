// What a rank tells rank 0 about its state before a save. It holds no data.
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

  // For tensors. The shape is the global one.
  DType dtype = DType::kUInt8;
  Dims shape;
  // Set for a regular layout.
  const MeshLayout* on_mesh = nullptr;
  // Set for an irregular one: this rank's non-empty boxes.
  std::optional<std::vector<Box>> boxes;
  // The earlier leaf that is the same tensor, or -1.
  int tied_to = -1;
  // Whether it is a module's buffer.
  bool is_buffer = false;

  // For values and per-rank values: whether a part is pickled or opaque.
  bool has_pickles = false;
  // For values: an empty map or list, which gives way if another rank has entries there.
  bool empty_container = false;

  // For per-rank values. None means the rank.
  std::optional<int64_t> key;
};

struct Description {
  // The same bytes on all ranks that have the same keys and regular layouts, so that only one of
  // them needs to send it.
  std::string common;
  // This rank's irregular boxes and keys. Usually empty.
  std::string particulars;
};

Description DescribeLeaves(const std::vector<LeafSpec>& leaves,
                           const std::vector<Note>& notes = {});

// One payload for each rank, with equal payloads kept once.
template <typename T>
struct Grouped {
  // In the order of the lowest rank that has each.
  std::vector<T> distinct;
  // For each rank, a position in `distinct`.
  std::vector<int> group_of;
};

}  // namespace shardkeep
