// Which part of a global tensor a rank's local tensor is.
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
  // One placement for each axis of the mesh, as for torch's DTensor. A rank outside the mesh holds
  // nothing.
  static Sharding OnMesh(Dims shape, Mesh mesh, std::vector<Placement> placements);

  // The local tensor is the box that starts at `offset`.
  static Sharding AtOffset(Dims shape, Dims offset);

  // The local tensor is one-dimensional, and holds consecutive elements, from `start`, of the
  // flattened tensor or of its flattened box `within` (FSDP1, ZeRO). Local elements beyond the end
  // are padding, which is neither saved nor changed by a load.
  static Sharding Flat(Dims shape, int64_t start, std::optional<Box> within = std::nullopt);

  // The local tensor is these ranges of dimension `dim`, joined in order (fused QKV, SwiGLU).
  static Sharding Ranges(Dims shape, int dim, std::vector<Range> ranges);

  const Dims& shape() const { return shape_; }
  // Internal. Null unless made by OnMesh.
  const MeshLayout* mesh_layout() const { return std::get_if<MeshLayout>(&kind_); }

  // The shape that the local tensor of `rank` must have. An error for AtOffset and Flat, which take
  // their extent from the local tensor.
  absl::StatusOr<Dims> LocalShape(int rank) const;

  // The rest is internal. A box of the global tensor in a local one's memory, in elements.
  struct Part {
    Box box;
    int64_t start = 0;
    Dims strides;

    bool operator==(const Part&) const = default;
  };

  // The non-empty boxes that `rank` holds in a local tensor of this shape and these strides.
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
