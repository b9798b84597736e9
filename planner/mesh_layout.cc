#include "shardkeep/planner/mesh_layout.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"

namespace shardkeep {
namespace {

using Kind = Placement::Kind;
using Runs = absl::InlinedVector<Range, 2>;

constexpr int64_t kMaxSplitFactor = 1 << 20;

int64_t Length(const Runs& runs) {
  int64_t length = 0;
  for (const Range& run : runs) length += run.size();
  return length;
}

// Returns the indices, out of `extent`, that go to position `index` of an axis of `count` ranks.
Runs Selection(int64_t extent, int64_t split_factor, int64_t count, int64_t index) {
  Runs selected;
  for (int64_t p = 0; p < split_factor; ++p) {
    const Range piece = Chunk(extent, split_factor, p);
    if (piece.size() == 0) break;
    const Range part = Chunk(piece.size(), count, index);
    if (part.size() > 0) selected.push_back({piece.start + part.start, piece.start + part.stop});
  }
  return selected;
}

// Treats the indices in `runs` as one sequence, and returns those at the positions in `selected`.
Runs Select(const Runs& runs, const Runs& selected) {
  Runs result;
  size_t run = 0;
  int64_t before = 0;
  for (Range wanted : selected) {
    while (wanted.size() > 0) {
      while (before + runs[run].size() <= wanted.start) before += runs[run++].size();
      const int64_t start = runs[run].start + wanted.start - before;
      const int64_t stop = std::min(runs[run].stop, start + wanted.size());
      if (!result.empty() && result.back().stop == start) {
        result.back().stop = stop;
      } else {
        result.push_back({start, stop});
      }
      wanted.start += stop - start;
    }
  }
  return result;
}

// Returns the global indices along `dim` that `coordinate` holds, in increasing order.
Runs RunsAlong(const MeshLayout& layout, size_t dim, int64_t extent, const Dims& coordinate) {
  if (extent == 0) return {};
  Runs runs = {{0, extent}};
  for (size_t axis = 0; axis < coordinate.size(); ++axis) {
    const Placement& placement = layout.placements[axis];
    if (placement.kind != Kind::kShard || std::cmp_not_equal(placement.dim, dim)) continue;
    runs = Select(runs, Selection(Length(runs), placement.split_factor, layout.mesh.shape()[axis],
                                  coordinate[axis]));
  }
  return runs;
}

// Returns how many of the indices in `runs` are below `limit`.
int64_t CountBelow(const Runs& runs, int64_t limit) {
  int64_t count = 0;
  for (const Range& run : runs) count += std::clamp<int64_t>(limit - run.start, 0, run.size());
  return count;
}

// Returns the positions, on an axis of `count` ranks, that get any index of `wanted`.
Dims PositionsTouching(int64_t extent, int64_t split_factor, int64_t count, Range wanted) {
  Dims positions;
  for (int64_t p = wanted.start / CeilDiv(extent, split_factor); p < split_factor; ++p) {
    const Range piece = Chunk(extent, split_factor, p);
    if (piece.start >= wanted.stop) break;
    const int64_t step = CeilDiv(piece.size(), count);
    const int64_t first = (std::max(wanted.start, piece.start) - piece.start) / step;
    const int64_t last = (std::min(wanted.stop, piece.stop) - 1 - piece.start) / step;
    for (int64_t i = first; i <= last; ++i) positions.push_back(i);
  }
  std::ranges::sort(positions);
  positions.erase(std::unique(positions.begin(), positions.end()), positions.end());
  return positions;
}

// Adds to `found` the coordinates that hold any of `wanted`, choosing a position on `axis` and on
// each later axis. `shape` and `wanted` are in the terms of the local tensor that the axes before
// `axis` leave. Placements keep indices in order, so a box stays a box on the way down.
void Descend(const MeshLayout& layout, size_t axis, const Dims& shape, const Box& wanted,
             Dims& coordinate, std::vector<Dims>& found) {
  while (axis < coordinate.size() && layout.placements[axis].kind != Kind::kShard) ++axis;
  if (axis == coordinate.size()) {
    found.push_back(coordinate);
    return;
  }
  const auto [kind, dim, split_factor] = layout.placements[axis];
  const int64_t count = layout.mesh.shape()[axis];
  const Range range = wanted.Along(dim);
  Dims local_shape = shape;
  Box local_wanted = wanted;
  for (const int64_t position : PositionsTouching(shape[dim], split_factor, count, range)) {
    const Runs held = Selection(shape[dim], split_factor, count, position);
    local_shape[dim] = Length(held);
    local_wanted.offset[dim] = CountBelow(held, range.start);
    local_wanted.shape[dim] = CountBelow(held, range.stop) - local_wanted.offset[dim];
    coordinate[axis] = position;
    Descend(layout, axis + 1, local_shape, local_wanted, coordinate, found);
  }
}

// Returns `layout` with `axis` moved to the end, where it cuts last, as an ordinary shard.
MeshLayout CuttingLast(const MeshLayout& layout, size_t axis) {
  const auto moved = [&](auto items) {
    if (!items.empty()) std::rotate(items.begin() + axis, items.begin() + axis + 1, items.end());
    return items;
  };
  const Dims shape = moved(layout.mesh.shape());
  std::vector<int> ranks;
  Dims coordinate(shape.size(), 0);
  do {
    Dims original = coordinate;
    std::rotate(original.begin() + axis, original.end() - 1, original.end());
    ranks.push_back(layout.mesh.RankAt(original));
  } while (NextCoordinate(shape, coordinate));
  MeshLayout result{Mesh(shape, std::move(ranks), moved(layout.mesh.axis_names())),
                    moved(layout.placements)};
  result.placements.back().split_factor = 1;
  return result;
}

}  // namespace

MeshLayout MeshLayout::AsHeld(const Dims& shape, int rank, const Dims& local_shape) const {
  const auto strided = std::ranges::find_if(
      placements, [](const Placement& placement) { return placement.split_factor > 1; });
  if (strided == placements.end()) return *this;
  const auto axis = static_cast<size_t>(strided - placements.begin());
  int64_t later = 1;
  for (size_t next = axis + 1; next < placements.size(); ++next) {
    if (placements[next] == Shard(strided->dim)) later *= mesh.shape()[next];
  }
  if (later != strided->split_factor || shape[strided->dim] % (later * mesh.shape()[axis]) == 0) {
    return *this;
  }
  MeshLayout nested = CuttingLast(*this, axis);
  const std::optional<Dims> coordinate = nested.mesh.CoordinateOf(rank);
  if (!coordinate) return nested;
  const Dims held = nested.LocalShape(shape, *coordinate);
  const bool fits = held == local_shape || (Volume(held) == 0 && Volume(local_shape) == 0);
  return fits ? nested : *this;
}

absl::Status MeshLayout::Validate(size_t ndim) const {
  SK_RETURN_IF_ERROR(mesh.status());
  if (placements.size() != mesh.shape().size()) {
    return absl::InvalidArgumentError(absl::StrCat("the mesh of shape ", ToString(mesh.shape()),
                                                   " needs one placement for each axis, and has ",
                                                   placements.size()));
  }
  for (const Placement& placement : placements) {
    if (placement.kind == Kind::kPartial) {
      return absl::InvalidArgumentError(
          "its placement is Partial, so each rank holds only a term of the value; reduce it first");
    }
    if (placement.kind != Kind::kShard) continue;
    if (placement.dim < 0 || std::cmp_greater_equal(placement.dim, ndim)) {
      return absl::InvalidArgumentError(
          absl::StrCat(ToString(placement), " does not fit a tensor of ",
                       Counted(static_cast<int64_t>(ndim), "dimension")));
    }
    if (placement.split_factor < 1 || placement.split_factor > kMaxSplitFactor) {
      return absl::InvalidArgumentError(absl::StrCat(
          ToString(placement), " needs a split factor between 1 and ", kMaxSplitFactor));
    }
  }
  return absl::OkStatus();
}

Dims MeshLayout::LocalShape(const Dims& shape, const Dims& coordinate) const {
  Dims local(shape.size());
  for (size_t d = 0; d < shape.size(); ++d) {
    local[d] = Length(RunsAlong(*this, d, shape[d], coordinate));
  }
  return local;
}

std::vector<LocalBox> MeshLayout::BoxesAt(const Dims& shape, const Dims& coordinate) const {
  std::vector<LocalBox> boxes = {{Box::Whole(shape), Dims(shape.size(), 0)}};
  for (size_t d = 0; d < shape.size(); ++d) {
    const Runs runs = RunsAlong(*this, d, shape[d], coordinate);
    if (runs.size() == 1) {
      for (LocalBox& local : boxes) {
        local.box.offset[d] = runs[0].start;
        local.box.shape[d] = runs[0].size();
      }
      continue;
    }
    std::vector<LocalBox> product;
    for (LocalBox& local : boxes) {
      for (const Range& run : runs) {
        local.box.offset[d] = run.start;
        local.box.shape[d] = run.size();
        product.push_back(local);
        local.local_offset[d] += run.size();
      }
    }
    boxes = std::move(product);
  }
  return boxes;
}

std::vector<Dims> MeshLayout::ShardsTouching(const Dims& shape, const Box& wanted) const {
  std::vector<Dims> found;
  Dims coordinate(placements.size(), 0);
  if (wanted.Volume() > 0) Descend(*this, 0, shape, wanted, coordinate, found);
  return found;
}

Dims MeshLayout::AxesOf(Kind kind) const {
  Dims axes = mesh.shape();
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (placements[axis].kind != kind) axes[axis] = 1;
  }
  return axes;
}

int MeshLayout::ReplicaCount() const { return static_cast<int>(Volume(AxesOf(Kind::kReplicate))); }

int MeshLayout::ReplicaAt(const Dims& coordinate) const {
  int64_t replica = 0;
  for (size_t axis = 0; axis < coordinate.size(); ++axis) {
    if (placements[axis].kind != Kind::kReplicate) continue;
    replica = replica * mesh.shape()[axis] + coordinate[axis];
  }
  return static_cast<int>(replica);
}

int MeshLayout::RankOfReplica(Dims coordinate, int replica) const {
  int64_t rest = replica;
  for (size_t axis = coordinate.size(); axis-- > 0;) {
    if (placements[axis].kind != Kind::kReplicate) continue;
    coordinate[axis] = rest % mesh.shape()[axis];
    rest /= mesh.shape()[axis];
  }
  return mesh.RankAt(coordinate);
}

std::string ToString(const Placement& placement) {
  switch (placement.kind) {
    case Kind::kReplicate:
      return "Replicate";
    case Kind::kAssumedReplica:
      return "AssumedReplica";
    case Kind::kPartial:
      return "Partial";
    case Kind::kShard:
      break;
  }
  if (placement.split_factor == 1) return absl::StrCat("Shard(", placement.dim, ")");
  return absl::StrCat("StridedShard(", placement.dim, ", ", placement.split_factor, ")");
}

std::string ToString(const MeshLayout& layout) {
  const std::vector<std::string>& names = layout.mesh.axis_names();
  std::string text;
  for (size_t axis = 0; axis < layout.placements.size(); ++axis) {
    absl::StrAppend(&text, axis == 0 ? "" : ", ",
                    names.empty() ? "" : Printable(names[axis]) + ": ",
                    ToString(layout.placements[axis]), " x ", layout.mesh.shape()[axis]);
  }
  return text;
}

}  // namespace shardkeep
