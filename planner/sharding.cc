#include "shardkeep/planner/sharding.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"

namespace shardkeep {
namespace {

template <typename... Text>
absl::Status Refuse(const Text&... text) {
  return absl::InvalidArgumentError(absl::StrCat(text...));
}

}  // namespace

Sharding Sharding::OnMesh(Dims shape, Mesh mesh, std::vector<Placement> placements) {
  // As in torch, a negative dimension counts from the end.
  const int ndim = static_cast<int>(shape.size());
  for (Placement& placement : placements) {
    if (placement.dim < 0 && placement.dim >= -ndim) placement.dim += ndim;
  }
  return {std::move(shape), MeshLayout{std::move(mesh), std::move(placements)}};
}

Sharding Sharding::AtOffset(Dims shape, Dims offset) {
  return {std::move(shape), Offset{std::move(offset)}};
}

Sharding Sharding::Flat(Dims shape, int64_t start, std::optional<Box> within) {
  Box box = within ? *std::move(within) : Box::Whole(shape);
  return {std::move(shape), FlatRange{start, std::move(box)}};
}

Sharding Sharding::Ranges(Dims shape, int dim, std::vector<Range> ranges) {
  const int ndim = static_cast<int>(shape.size());
  if (dim < 0 && dim >= -ndim) dim += ndim;
  return {std::move(shape), DimRanges{dim, std::move(ranges)}};
}

absl::StatusOr<Dims> Sharding::LocalShape(int rank) const {
  SK_RETURN_IF_ERROR(CheckShape(shape_));
  if (const MeshLayout* layout = mesh_layout()) {
    SK_RETURN_IF_ERROR(layout->Validate(shape_.size()));
    const std::optional<Dims> coordinate = layout->mesh.CoordinateOf(rank);
    return coordinate ? layout->LocalShape(shape_, *coordinate) : Dims{0};
  }
  const auto* joined = std::get_if<DimRanges>(&kind_);
  if (joined == nullptr) return Refuse("this kind of sharding does not fix the local shape");
  if (joined->dim < 0 || joined->dim >= std::ssize(shape_)) {
    return Refuse("the shape ", ToString(shape_), " has no dimension ", joined->dim);
  }
  Dims local = shape_;
  local[joined->dim] = 0;
  for (const Range& range : joined->ranges) {
    if (range.start < 0 || range.stop < range.start || range.stop > shape_[joined->dim]) {
      return Refuse("the range ", range.start, ":", range.stop, " lies outside dimension ",
                    joined->dim, " of ", ToString(shape_));
    }
    local[joined->dim] += range.size();
  }
  return local;
}

absl::StatusOr<std::vector<Sharding::Part>> Sharding::Parts(int rank, const Dims& local_shape,
                                                            const Dims& local_strides) const {
  SK_RETURN_IF_ERROR(CheckShape(shape_));
  if (const auto* flat = std::get_if<FlatRange>(&kind_)) {
    return FlatParts(*flat, local_shape, local_strides);
  }
  SK_ASSIGN_OR_RETURN(std::vector<LocalBox> boxes, LocalBoxes(rank, local_shape));
  const Dims origin(local_shape.size(), 0);
  std::vector<Part> parts;
  parts.reserve(boxes.size());
  for (LocalBox& local : boxes) {
    parts.push_back({std::move(local.box), Displacement(origin, local.local_offset, local_strides),
                     local_strides});
  }
  return parts;
}

absl::StatusOr<std::vector<Sharding::Part>> Sharding::FlatParts(const FlatRange& flat,
                                                                const Dims& local_shape,
                                                                const Dims& local_strides) const {
  if (local_shape.size() != 1) {
    return Refuse("a flat shard must have one dimension, and has the shape ",
                  ToString(local_shape));
  }
  if (!flat.within.FitsIn(shape_)) {
    return Refuse("the flattened box lies outside the shape ", ToString(shape_));
  }
  if (flat.start < 0) return Refuse("a flat shard cannot start at ", flat.start);
  const int64_t count = std::clamp<int64_t>(flat.within.Volume() - flat.start, 0, local_shape[0]);
  Dims strides = RowMajorStrides(flat.within.shape);
  for (int64_t& stride : strides) stride *= local_strides[0];
  std::vector<Part> parts;
  int64_t before = 0;
  for (const Box& box : FlatRangeBoxes(flat.within, {flat.start, flat.start + count})) {
    parts.push_back({box, before * local_strides[0], strides});
    before += box.Volume();
  }
  return parts;
}

absl::StatusOr<std::vector<LocalBox>> Sharding::LocalBoxes(int rank,
                                                           const Dims& local_shape) const {
  std::vector<LocalBox> boxes;
  const bool empty = Volume(local_shape) == 0;
  if (const auto* at = std::get_if<Offset>(&kind_)) {
    if (empty) return boxes;
    const Box box{at->offset, local_shape};
    if (!box.FitsIn(shape_)) {
      return Refuse("a shard of shape ", ToString(local_shape), " at ", ToString(at->offset),
                    " lies outside the shape ", ToString(shape_));
    }
    boxes.push_back({box, Dims(shape_.size(), 0)});
    return boxes;
  }

  // torch gives empty shards various shapes, so any empty tensor is accepted for an empty shard.
  SK_ASSIGN_OR_RETURN(const Dims expected, LocalShape(rank));
  if (empty && Volume(expected) == 0) return boxes;
  const MeshLayout* layout = mesh_layout();
  const std::optional<Dims> coordinate =
      layout != nullptr ? layout->mesh.CoordinateOf(rank) : std::nullopt;
  if (layout != nullptr && !coordinate) {
    return Refuse("this rank is outside the tensor's mesh, and its local tensor is not empty");
  }
  if (local_shape != expected) {
    return Refuse("the local tensor has the shape ", ToString(local_shape),
                  ", but this rank's part of ", ToString(shape_), " has the shape ",
                  ToString(expected));
  }
  if (coordinate) return layout->BoxesAt(shape_, *coordinate);

  const auto& [dim, ranges] = std::get<DimRanges>(kind_);
  LocalBox local{Box::Whole(shape_), Dims(shape_.size(), 0)};
  for (const Range& range : ranges) {
    local.box.offset[dim] = range.start;
    local.box.shape[dim] = range.size();
    if (range.size() > 0) boxes.push_back(local);
    local.local_offset[dim] += range.size();
  }
  return boxes;
}

}  // namespace shardkeep
