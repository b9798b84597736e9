// One stored copy of a leaf, and the requests that read it.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/read_plan.h"
#include "shardkeep/dcp/state.h"

namespace shardkeep {

struct LeafRef {
  // Null if this rank cannot read the data. Then only the functions that make requests work.
  CheckpointReader* checkpoint = nullptr;
  const Catalog* catalog = nullptr;
  // The entry of the catalog, and which of its copies.
  int entry = 0;
  int copy = 0;
  // As in Record.
  int part = 0;
  // The catalog entry, or for a part, the entry of the subtree's catalog.
  const Entry* leaf = nullptr;

  static LeafRef Of(CheckpointReader& checkpoint, int entry, int copy);

  // For a per-rank entry: the catalog of this copy's subtree, and one of its leaves.
  absl::StatusOr<Catalog> ReadSubtree() const;
  LeafRef Inside(const Catalog& subtree, int leaf_number) const;

  // For anything but a tensor entry: its one run of bytes.
  absl::StatusOr<Extent> Locate() const;
  // Adds the request that fills `bytes`.
  absl::Status RequestBytes(std::string& bytes, std::vector<ReadRequest>& requests) const;
  // For a plain value: what those bytes mean.
  absl::StatusOr<State> Decode(std::string_view bytes) const;

  // For a tensor: adds the requests that fill `into`.
  absl::Status Request(const Region& into, bool shared, std::vector<ReadRequest>& requests) const;
  // Adds the requests that put these `elements` of `box`, in row-major order, at `out`.
  absl::Status RequestElements(const Box& box, Range elements, DType dtype, std::byte* out,
                               std::vector<ReadRequest>& requests) const;

  bool IsSameData(const LeafRef& other) const;

 private:
  int writer() const { return catalog->entries[entry].copies->layouts[copy].lowest_rank(); }
  absl::Status Add(ReadRequest request, std::vector<ReadRequest>& requests) const;
  absl::Status Blame(const absl::Status& damage) const;
};

// Reads plain values of one checkpoint, on this thread.
absl::StatusOr<std::vector<State>> ReadValues(const std::vector<LeafRef>& values);

}  // namespace shardkeep
