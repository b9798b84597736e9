// A reference to one stored copy of a leaf, which makes the requests that read it. The matcher,
// exports, Diff, Verify and cli/listing.cc get at saved data through LeafRefs.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/pipeline/read_plan.h"
#include "shardkeep/dcp/state.h"

namespace shardkeep {

// A LeafRef owns nothing: the checkpoint and the catalogs must outlive it.
struct LeafRef {
  // The checkpoint that has the data, or null if this rank cannot read the data itself. Locate,
  // ReadSubtree and ReadValues must not be called if it is null.
  CheckpointReader* checkpoint = nullptr;
  const Catalog* catalog = nullptr;
  // The position of the entry in `catalog`, and the number of the entry's copy.
  int entry = 0;
  int copy = 0;
  // 0 for the entry itself, or k + 1 for the data of leaf k of a per-rank entry's subtree.
  int part = 0;
  // The description of the leaf: an entry of `catalog` or, if `part` is not 0, of the subtree's
  // catalog.
  const Entry* leaf = nullptr;

  static LeafRef Of(CheckpointReader& checkpoint, int entry, int copy);

  // Returns the entry's dotted name. If the entry has a copy for each rank, or copies that differ,
  // the copy's lowest rank follows, as in "mean[rank 1]".
  std::string Name() const;

  // For a per-rank entry: reads and checks the catalog of this copy's subtree, on this thread.
  absl::StatusOr<Catalog> ReadSubtree() const;
  // For a per-rank entry: returns a reference to a leaf of `subtree`, the catalog of this copy.
  LeafRef Inside(const Catalog& subtree, int leaf_number) const;

  // Returns where the leaf's one run of bytes lies. Not for a tensor entry of `catalog`, which may
  // have several pieces.
  absl::StatusOr<Extent> Locate() const;
  // Adds to `requests` the request that fills `bytes` with the leaf's encoding. `bytes` must stay
  // in place until the request is filled.
  absl::Status RequestBytes(std::string& bytes, std::vector<ReadRequest>& requests) const;
  // For a plain value: decodes the `bytes` that RequestBytes asked for. An error names the key.
  absl::StatusOr<State> Decode(std::string_view bytes) const;

  // For a tensor: adds to `requests` the requests that fill `into`. `shared` says whether other
  // ranks are likely to read the same bytes.
  absl::Status Request(const Region& into, bool shared, std::vector<ReadRequest>& requests) const;
  // Does what Request does for a region that no other rank wants. If the data comes in an exchange,
  // adds one request for all pieces, however many ranks have one.
  absl::Status RequestWhole(const Region& into, std::vector<ReadRequest>& requests) const;
  // For a tensor: adds the requests that put a range of the elements of `box`, numbered in
  // row-major order, contiguously at `out` as `dtype`.
  absl::Status RequestElements(const Box& box, Range elements, DType dtype, std::byte* out,
                               std::vector<ReadRequest>& requests) const;

  // Returns the rank that wrote the leaf. Not for a tensor entry of `catalog`.
  int writer() const { return catalog->entries[entry].copies->layouts[copy].lowest_rank(); }

  // Returns whether both references lead to the same stored bytes, as those of tied tensors do.
  bool IsSameData(const LeafRef& other) const;

 private:
  absl::Status Add(ReadRequest request, std::vector<ReadRequest>& requests) const;
  absl::Status Blame(const absl::Status& damage) const;
};

// Reads and decodes plain values, on this thread. All of `values` must be of one checkpoint.
absl::StatusOr<std::vector<State>> ReadValues(const std::vector<LeafRef>& values);

}  // namespace shardkeep
