// Implements ReadShards of object_tree.h, which TreeOf calls: finds the boxes that one rank holds
// of a pickled ShardedTensor or DTensor.
#include <algorithm>

#include "shardkeep/base/status.h"
#include "shardkeep/planner/mesh_layout.h"
#include "shardkeep/storage/foreign/torch/object_tree.h"

namespace shardkeep {
namespace {

using pickle::Node;

// The most pieces of a strided shard. Each piece becomes a box.
constexpr int64_t kMostPieces = 1 << 16;
// The most ranks in the mesh of a strided shard. MeshLayout::AsHeld lists a mesh's ranks, and a
// small pickle can claim millions of them.
constexpr int kLargestStridedMesh = 1 << 17;

// Adds a ShardedTensor's local shards, which are the first item of its `state`, to the leaf.
// Returns false if one of them is no dense tensor.
absl::StatusOr<bool> ReadShardedTensor(const Node& state, TorchLeaf& leaf) {
  for (const Node* shard : state[0].items) {
    SK_ASSIGN_OR_RETURN(std::optional<TorchTensor> local,
                        TorchTensor::Of(shard->Attribute("tensor")));
    if (!local) return false;
    SK_ASSIGN_OR_RETURN(
        Dims offset,
        shard->Attribute("metadata").Attribute("shard_offsets").Counts("a shard's offset"));
    Box box{std::move(offset), local->elements.shape};
    if (box.Volume() > 0 && !box.FitsIn(leaf.shape))
      return absl::DataLossError("a shard lies outside its tensor");
    leaf.parts.push_back({std::move(box), *std::move(local)});
  }
  return true;
}

// Returns the size of a mesh's axis. An axis that was flattened from several has a list of sizes.
absl::StatusOr<int64_t> SizeOfAxis(const Node& sizes) {
  if (!sizes.is_sequence()) return sizes.Count("a mesh's size");
  SK_ASSIGN_OR_RETURN(const Dims factors, sizes.Counts("a mesh's size"));
  SK_RETURN_IF_ERROR(AsDamage(CheckShape(factors)));
  return Volume(factors);
}

// Returns the shape of a DeviceMesh. Releases of torch keep it in three ways: as the shape of the
// tensor `mesh`, in `_layout.shape`, or in `_layout.axes`.
absl::StatusOr<Dims> ShapeOfMesh(const Node& mesh) {
  SK_ASSIGN_OR_RETURN(const std::optional<TorchTensor> ranks,
                      TorchTensor::Of(mesh.Attribute("mesh")));
  if (ranks) return ranks->elements.shape;
  const Node& layout = mesh.Attribute("_layout");
  const Node& axes = layout.Attribute("axes");
  const Node& list = axes.is_none() ? layout.Attribute("shape") : axes;
  Dims shape;
  for (size_t i = 0; i < std::min(list.items.size(), kMaxDims + 1); ++i) {
    SK_ASSIGN_OR_RETURN(shape.emplace_back(),
                        SizeOfAxis(axes.is_none() ? list[i] : list[i].Attribute("shape")));
  }
  return shape;
}

// Returns whether the mesh axes that cut one dimension do so from left to right, in every
// dimension.
bool HasUsualOrder(const Node& spec) {
  return std::ranges::all_of(spec.Attribute("shard_order").items, [](const Node* entry) {
    const absl::StatusOr<Dims> axes = entry->Argument(1).Counts("");
    return axes.ok() && std::ranges::is_sorted(*axes);
  });
}

absl::StatusOr<bool> ReadDTensor(const Node& object, TorchLeaf& leaf) {
  const Node& spec = object.Attribute("_spec");
  SK_ASSIGN_OR_RETURN(const std::optional<TorchTensor> local,
                      TorchTensor::Of(object.Attribute("_local_tensor")));
  if (!local || !HasUsualOrder(spec) || spec.Attribute("placements").items.size() > kMaxDims)
    return false;
  std::vector<Placement> placements;
  int64_t pieces = 1;
  for (const Node* placement : spec.Attribute("placements").items) {
    const std::string_view kind = placement->ShortName();
    Placement& added = placements.emplace_back();
    if (kind == "Replicate") continue;
    if (kind != "Shard" && kind != "_StridedShard") return false;
    SK_ASSIGN_OR_RETURN(const int64_t dim,
                        placement->Attribute("dim").Count("a shard's dimension"));
    const int64_t factor =
        kind == "Shard" ? 1 : placement->Attribute("split_factor").Count("").value_or(0);
    if (factor < 1 || factor > kMostPieces / pieces) return false;
    pieces *= factor;
    added = StridedShard(static_cast<int>(std::min<int64_t>(dim, kMaxDims)), factor);
  }
  const Node& mesh = spec.Attribute("mesh");
  // A rank outside the mesh has no coordinate, and holds no shard.
  if (mesh.Attribute("_coordinate_on_dim").is_none()) return true;
  SK_ASSIGN_OR_RETURN(const Dims coordinate,
                      mesh.Attribute("_coordinate_on_dim").Counts("a rank's place"));
  SK_ASSIGN_OR_RETURN(Dims grid, ShapeOfMesh(mesh));
  if (!Box{coordinate, Dims(coordinate.size(), 1)}.FitsIn(grid)) {
    return absl::DataLossError("a rank lies outside its mesh");
  }
  const MeshLayout declared{Mesh(std::move(grid)), std::move(placements)};
  SK_RETURN_IF_ERROR(AsDamage(declared.Validate(leaf.shape.size())));
  if (pieces > 1 && declared.mesh.size() > kLargestStridedMesh) return false;
  const int rank = declared.mesh.RankAt(coordinate);
  const MeshLayout layout = declared.AsHeld(leaf.shape, rank, local->elements.shape);
  // AsHeld may have reordered the mesh's axes, so the coordinate is looked up again.
  const Dims place = layout.mesh.CoordinateOf(rank).value_or(coordinate);
  const Dims local_shape = layout.LocalShape(leaf.shape, place);
  for (auto& [box, local_offset] : layout.BoxesAt(leaf.shape, place)) {
    if (local->elements.shape != local_shape) {
      return absl::DataLossError("a local tensor does not have the shape that its placements give");
    }
    TorchTensor part = local->Part({std::move(local_offset), box.shape});
    leaf.parts.push_back({std::move(box), std::move(part)});
  }
  return true;
}

}  // namespace

// A ShardedTensor and a DTensor are both pickled as
// _rebuild_from_type_v2(_rebuild_wrapper_subclass, class, (class, dtype, shape, ...), state).
absl::StatusOr<bool> ReadShards(const Node& node, TorchLeaf& leaf) {
  const Node& call = node.ShortName().starts_with("_rebuild_parameter") ? node.Argument(0) : node;
  const std::string_view kind = call.Argument(1).ShortName();
  const std::optional<DType> dtype = DTypeNamed(call.Argument(2)[1].ShortName());
  if (call.ShortName() != "_rebuild_from_type_v2" || !dtype ||
      (kind != "ShardedTensor" && kind != "DTensor")) {
    return false;
  }
  TorchLeaf shards{.path = leaf.path, .kind = TorchLeaf::Kind::kShards, .dtype = *dtype};
  SK_ASSIGN_OR_RETURN(shards.shape, call.Argument(2)[2].Counts("a tensor's shape"));
  SK_RETURN_IF_ERROR(AsDamage(CheckShape(shards.shape)));
  Node object;
  object.state = &call.Argument(3);
  SK_ASSIGN_OR_RETURN(const bool known, kind == "DTensor"
                                            ? ReadDTensor(object, shards)
                                            : ReadShardedTensor(*object.state, shards));
  if (known) leaf = std::move(shards);
  return known;
}

}  // namespace shardkeep
