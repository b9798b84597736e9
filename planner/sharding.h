// Says which part of a global tensor a rank's local tensor is. Users put a Sharding into a DTensor
// (dcp/dtensor.h), the Python binding makes one for each sharded tensor, and
// dcp/state/flat_state.cc turns it into boxes.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"
#include "shardkeep/planner/mesh_layout.h"

namespace shardkeep {

// In every factory, `shape` is the shape of the global tensor. A mistake in the arguments is
// reported, with the tensor's key, by the call that is given the sharding.
//
// Between them, the ranks that save a tensor must hold every element. Two ranks may hold exactly
// the same box, as replicas; any other overlap is refused. A load may want any parts.
class Sharding {
 public:
  // Returns a sharding with one placement for each axis of the mesh, as for torch's DTensor. A rank
  // outside the mesh holds nothing.
  static Sharding OnMesh(Dims shape, Mesh mesh, std::vector<Placement> placements);

  // Returns a sharding whose local tensor is the box that starts at `offset`.
  static Sharding AtOffset(Dims shape, Dims offset);

  // Returns a sharding whose local tensor is one-dimensional, as in FSDP1 and ZeRO. The local
  // tensor holds consecutive elements, from `start`, of the flattened global tensor or of its
  // flattened box `within`. Local elements beyond the end are padding, which is neither saved nor
  // changed by a load.
  static Sharding Flat(Dims shape, int64_t start, std::optional<Box> within = std::nullopt);

  // Returns a sharding whose local tensor is the given ranges of dimension `dim`, joined in order,
  // as for a fused QKV or SwiGLU weight.
  static Sharding Ranges(Dims shape, int dim, std::vector<Range> ranges);

  const Dims& shape() const { return shape_; }
  // Internal. Returns the mesh and its placements, or null unless OnMesh made the sharding.
  const MeshLayout* mesh_layout() const { return std::get_if<MeshLayout>(&kind_); }

  // Returns the shape that the local tensor of `rank` must have. Returns an error for AtOffset and
  // Flat, which take their extent from the local tensor.
  absl::StatusOr<Dims> LocalShape(int rank) const;

  // Internal. A box of the global tensor, and where it lies in the local tensor's memory. `start`
  // and `strides` count elements.
  struct Part {
    Box box;
    int64_t start = 0;
    Dims strides;

    bool operator==(const Part&) const = default;
  };

  // Internal. Returns the non-empty boxes that `rank` holds in a local tensor of this shape and
  // these strides, or an error if the local tensor does not fit the sharding.
  absl::StatusOr<std::vector<Part>> Parts(int rank, const Dims& local_shape,
                                          const Dims& local_strides) const;

 private:
  struct Offset {
    Dims offset;
  };
  struct FlatRange {
    int64_t start;
    Box within;
  };
  struct DimRanges {
    int dim;
    std::vector<Range> ranges;
  };
  using Kind = std::variant<MeshLayout, Offset, FlatRange, DimRanges>;

  Sharding(Dims shape, Kind kind) : shape_(std::move(shape)), kind_(std::move(kind)) {}

  absl::StatusOr<std::vector<Part>> FlatParts(const FlatRange& flat, const Dims& local_shape,
                                              const Dims& local_strides) const;
  absl::StatusOr<std::vector<LocalBox>> LocalBoxes(int rank, const Dims& local_shape) const;

  Dims shape_;
  Kind kind_;
};

}  // namespace shardkeep
