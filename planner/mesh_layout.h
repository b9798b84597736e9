// Regular layouts: a mesh, and what each of its axes does to a tensor.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "shardkeep/planner/box.h"
#include "shardkeep/planner/mesh.h"

namespace shardkeep {

struct Placement {
  enum class Kind : uint8_t { kReplicate, kShard, kAssumedReplica, kPartial };

  Kind kind = Kind::kReplicate;
  int dim = 0;
  int64_t split_factor = 1;

  bool operator==(const Placement&) const = default;
  template <typename H>
  friend H AbslHashValue(H state, const Placement& placement) {
    return H::combine(std::move(state), placement.kind, placement.dim, placement.split_factor);
  }
};

// The ranks along this axis hold consecutive pieces of dimension `dim`, cut as torch.chunk does.
inline Placement Shard(int dim) { return {Placement::Kind::kShard, dim}; }

// torch's _StridedShard: `dim` is cut into `split_factor` pieces, each piece is sharded, and a rank
// holds its part of every piece, in order.
inline Placement StridedShard(int dim, int64_t split_factor) {
  return {Placement::Kind::kShard, dim, split_factor};
}

// The ranks along this axis hold the same data, and share the writing. Copies that have drifted
// apart are all stored, and on other ranks the lowest holder's stands for them.
inline Placement Replicate() { return {}; }

// For the axes of a root mesh that a tensor's sub-mesh leaves out. Ranks along such an axis need
// not all have the tensor. Those that do are compared, and all are stored if they differ.
inline Placement AssumedReplica() { return {Placement::Kind::kAssumedReplica}; }

// Terms of a pending reduction. Always refused: reduce first.
inline Placement Partial() { return {Placement::Kind::kPartial}; }

// The rest is internal. This is a box of a global tensor, and where it starts in the local one.
struct LocalBox {
  Box box;
  Dims local_offset;
};

// Placements apply from left to right, each cutting what the ones before left.
struct MeshLayout {
  Mesh mesh;
  std::vector<Placement> placements;

  // The other functions need a layout that passed this, for a tensor of `ndim` dimensions.
  absl::Status Validate(size_t ndim) const;

  // FSDP2 marks its axis as a StridedShard, but in fact cuts what the later axes have left. The two
  // readings differ where the shards are uneven. This returns the layout as FSDP2 means it if the
  // local tensor of `rank` fits that, and otherwise this layout.
  MeshLayout AsHeld(const Dims& shape, int rank, const Dims& local_shape) const;

  // The shape of the local tensor at a coordinate of the mesh.
  Dims LocalShape(const Dims& shape, const Dims& coordinate) const;
  // Its non-empty boxes, in row-major order of the local tensor.
  std::vector<LocalBox> BoxesAt(const Dims& shape, const Dims& coordinate) const;
  // The coordinates, zero on every axis that does not shard, that hold any element of `wanted`.
  // Takes time in proportion to the answer, not to the size of the mesh.
  std::vector<Dims> ShardsTouching(const Dims& shape, const Box& wanted) const;

  // The mesh's shape, with 1 on every axis of another kind.
  Dims AxesOf(Placement::Kind kind) const;
  // Replicas are numbered in row-major order of the Replicate axes.
  int ReplicaCount() const;
  int ReplicaAt(const Dims& coordinate) const;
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
