// Regular layouts: a mesh, and what each of its axes does to a tensor, as in torch's DTensor. Users
// give placements to Sharding::OnMesh. Sharding and Layout use the internal MeshLayout to work out
// each rank's boxes.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/planner/box.h"
#include "shardkeep/planner/mesh.h"

namespace shardkeep {

// What one axis of a mesh does to a tensor. Make one with Shard, Replicate or their like, below.
struct Placement {
  enum class Kind : uint8_t { kReplicate, kShard, kAssumedReplica, kPartial };

  Kind kind = Kind::kReplicate;
  // For kShard, the dimension of the tensor that is cut.
  int dim = 0;
  // For kShard, 1 unless the shard is strided: see StridedShard.
  int64_t split_factor = 1;

  bool operator==(const Placement&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const Placement& placement) {
    return H::combine(std::move(state), placement.kind, placement.dim, placement.split_factor);
  }
};

// Returns the placement in which the ranks along the axis hold consecutive pieces of dimension
// `dim`, cut as torch.chunk does.
inline Placement Shard(int dim) { return {Placement::Kind::kShard, dim}; }

// Returns torch's _StridedShard: `dim` is cut into `split_factor` pieces, each piece is sharded,
// and a rank holds its part of every piece, in order. With a factor of 2, 8 rows and 2 ranks, rank
// 0 holds the rows 0:2 and 4:6.
inline Placement StridedShard(int dim, int64_t split_factor) {
  return {Placement::Kind::kShard, dim, split_factor};
}

// Returns the placement in which the ranks along the axis hold the same data (declared replicas),
// and share the writing. If the copies have drifted apart, all are stored, and a load on other
// ranks takes the lowest holder's.
inline Placement Replicate() { return {}; }

// Returns the placement for an axis of a root mesh that the tensor's sub-mesh leaves out. Ranks
// along such an axis need not all have the tensor. The copies of those that do are compared, and
// all are stored if they differ.
inline Placement AssumedReplica() { return {Placement::Kind::kAssumedReplica}; }

// Returns the placement in which each rank holds a term of a pending reduction. Every call refuses
// such a tensor: reduce it first.
inline Placement Partial() { return {Placement::Kind::kPartial}; }

// Internal. A box of a global tensor, and where that box starts in a rank's local tensor.
struct LocalBox {
  Box box;
  Dims local_offset;
};

// Internal. A mesh with a placement for each axis. Placements apply from left to right, each
// cutting what the ones before have left. In the functions, `shape` is the tensor's global shape.
struct MeshLayout {
  Mesh mesh;
  std::vector<Placement> placements;

  // Checks that the layout suits a tensor of `ndim` dimensions. The other functions need a layout
  // that has passed this check.
  absl::Status Validate(size_t ndim) const;

  // Returns the layout as FSDP2 means it if `local_shape`, the shape of the local tensor of `rank`,
  // fits that meaning, and otherwise the layout unchanged. FSDP2 marks its axis as a StridedShard,
  // but in fact cuts what the later axes have left. The two meanings differ where the shards are
  // uneven.
  MeshLayout AsHeld(const Dims& shape, int rank, const Dims& local_shape) const;

  // Returns the shape of the local tensor at `coordinate` of the mesh.
  Dims LocalShape(const Dims& shape, const Dims& coordinate) const;
  // Returns the non-empty boxes held at `coordinate`, in row-major order of the local tensor.
  std::vector<LocalBox> BoxesAt(const Dims& shape, const Dims& coordinate) const;
  // Returns the mesh coordinates that hold any element of `wanted`, with zero on every axis that
  // does not shard. Takes time in proportion to the answer, not to the size of the mesh.
  std::vector<Dims> ShardsTouching(const Dims& shape, const Box& wanted) const;

  // Returns the mesh's shape, with 1 on every axis whose placement is not of `kind`.
  Dims AxesOf(Placement::Kind kind) const;
  // Returns the number of declared replicas, which are numbered in row-major order of the Replicate
  // axes.
  int ReplicaCount() const;
  // Returns the number of the replica that `coordinate` belongs to.
  int ReplicaAt(const Dims& coordinate) const;
  // Returns the rank that holds, in replica `replica`, the same shard as `coordinate`.
  int RankOfReplica(Dims coordinate, int replica) const;

  bool operator==(const MeshLayout&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const MeshLayout& layout) {
    return H::combine(std::move(state), layout.mesh, layout.placements);
  }
};

std::string ToString(const Placement& placement);  // Shard(0)
std::string ToString(const MeshLayout& layout);    // Replicate x 2, Shard(0) x 4

}  // namespace shardkeep
