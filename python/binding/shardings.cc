#include "shardkeep/binding/shardings.h"

#include <pybind11/stl.h>

#include "shardkeep/base/status.h"
#include "shardkeep/binding/bridge.h"

namespace shardkeep::python {
namespace {

using Numbers = std::vector<int64_t>;
using Pairs = std::vector<std::pair<int64_t, int64_t>>;

Dims DimsOf(const Numbers& numbers) { return {numbers.begin(), numbers.end()}; }

Sharding Flat(const Numbers& shape, int64_t start,
              const std::optional<std::pair<Numbers, Numbers>>& within) {
  if (!within) return Sharding::Flat(DimsOf(shape), start);
  return Sharding::Flat(DimsOf(shape), start, Box{DimsOf(within->first), DimsOf(within->second)});
}

Sharding Ranges(const Numbers& shape, int dim, const Pairs& pairs) {
  std::vector<Range> ranges;
  for (const auto& [start, stop] : pairs) ranges.push_back({start, stop});
  return Sharding::Ranges(DimsOf(shape), dim, std::move(ranges));
}

// For each box that a rank holds: its offset and shape, and its start and strides in the local
// tensor.
using HeldBoxes = std::vector<std::tuple<Numbers, Numbers, int64_t, Numbers>>;

HeldBoxes BoxesHeld(const Sharding& sharding, int rank, const Numbers& local_shape,
                    const Numbers& local_strides) {
  const auto numbers = [](const Dims& dims) { return Numbers(dims.begin(), dims.end()); };
  const std::vector<Sharding::Part> parts =
      Check(sharding.Parts(rank, DimsOf(local_shape), DimsOf(local_strides)));
  HeldBoxes boxes;
  for (const Sharding::Part& part : parts) {
    boxes.emplace_back(numbers(part.box.offset), numbers(part.box.shape), part.start,
                       numbers(part.strides));
  }
  return boxes;
}

}  // namespace

absl::StatusOr<Sharding> Placing::For(Dims shape, const Dims& local_shape) const {
  // An invalid layout is returned as it is, so that the engine reports the mistake with the
  // tensor's key.
  Sharding given = Sharding::OnMesh(shape, layout.mesh, layout.placements);
  const absl::Status validity = given.mesh_layout()->Validate(shape.size());
  if (!validity.ok() && is_of_job) return given;
  SK_RETURN_IF_ERROR(validity);
  MeshLayout held = given.mesh_layout()->AsHeld(shape, own_rank, local_shape);
  if (is_of_job) {
    return Sharding::OnMesh(std::move(shape), std::move(held.mesh), std::move(held.placements));
  }
  const std::optional<Dims> coordinate = held.mesh.CoordinateOf(own_rank);
  std::vector<LocalBox> boxes;
  if (coordinate) boxes = held.BoxesAt(shape, *coordinate);
  if (boxes.size() > 1) {
    return absl::UnimplementedError("a shard in several pieces needs its whole mesh in `group`");
  }
  Dims offset = boxes.empty() ? Dims(shape.size(), 0) : boxes[0].box.offset;
  return Sharding::AtOffset(std::move(shape), std::move(offset));
}

void DefineShardings(py::module_& module) {
  py::class_<Sharding>(module, "Sharding")
      .def_static("at_offset",
                  [](const Numbers& shape, const Numbers& offset) {
                    return Sharding::AtOffset(DimsOf(shape), DimsOf(offset));
                  })
      .def_static("flat", Flat)
      .def_static("ranges", Ranges)
      // No sharding from at_offset, flat or ranges depends on the rank, so `boxes` passes rank 0.
      .def("boxes", [](const Sharding& sharding, const Numbers& shape, const Numbers& strides) {
        return BoxesHeld(sharding, 0, shape, strides);
      });

  py::class_<Placement>(module, "Placement")
      .def_static("shard", StridedShard)
      .def_static("replicate", Replicate)
      .def_static("assumed_replica", AssumedReplica)
      .def_static("partial", Partial);

  py::class_<Placing>(module, "Placing")
      .def(py::init([](const Numbers& shape, std::vector<int> ranks, std::vector<std::string> names,
                       std::vector<Placement> placements, int own_rank, bool is_of_job) {
        return Placing{
            {Mesh(DimsOf(shape), std::move(ranks), std::move(names)), std::move(placements)},
            own_rank,
            is_of_job};
      }))
      .def("boxes", [](const Placing& placing, const Numbers& shape, const Numbers& local_shape,
                       const Numbers& local_strides) {
        return BoxesHeld(Check(placing.For(DimsOf(shape), DimsOf(local_shape))), placing.own_rank,
                         local_shape, local_strides);
      });
}

}  // namespace shardkeep::python
