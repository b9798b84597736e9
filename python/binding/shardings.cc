#include "shardkeep/binding/shardings.h"

#include <pybind11/stl.h>

#include "shardkeep/binding/bridge.h"
#include "shardkeep/dcp/stateful.h"
#include "shardkeep/planner/status.h"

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

Path PathFrom(const py::args& keys) {
  Path path;
  for (const py::handle key : keys) {
    path.push_back(py::isinstance<py::int_>(key) ? Key(key.cast<int64_t>())
                                                 : Key(Utf8(py::str(key))));
  }
  return path;
}

py::tuple PathOf(const SavedTensor& saved) {
  py::list keys;
  for (const Key& key : saved.path) {
    keys.append(key.kind() == Key::Kind::kName ? py::object(Text(key.name()))
                                               : py::int_(key.number()));
  }
  return keys;
}

}  // namespace

absl::StatusOr<Sharding> Placing::For(Dims shape) const {
  if (!own_rank) return Sharding::OnMesh(std::move(shape), layout.mesh, layout.placements);
  SK_RETURN_IF_ERROR(layout.Validate(shape.size()));
  const std::optional<Dims> coordinate = layout.mesh.CoordinateOf(*own_rank);
  std::vector<LocalBox> boxes;
  if (coordinate) boxes = layout.BoxesAt(shape, *coordinate);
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
      .def_static("ranges", Ranges);

  py::class_<Placement>(module, "Placement")
      .def_static("shard", StridedShard)
      .def_static("replicate", Replicate)
      .def_static("assumed_replica", AssumedReplica)
      .def_static("partial", Partial);

  py::class_<Placing>(module, "Placing")
      .def(py::init([](const Numbers& shape, std::vector<int> ranks, std::vector<std::string> names,
                       std::vector<Placement> placements, std::optional<int> own_rank) {
        return Placing{
            {Mesh(DimsOf(shape), std::move(ranks), std::move(names)), std::move(placements)},
            own_rank};
      }));

  py::class_<Saved>(module, "Saved")
      .def("tensors", [](const Saved& saved) { return saved.tensors; })
      .def("has",
           [](const Saved& saved, const py::args& keys) { return saved.has(PathFrom(keys)); })
      .def("leaves_out", [](const Saved& saved, const py::args& keys) {
        return saved.leaves_out(PathFrom(keys));
      });

  py::class_<SavedTensor>(module, "SavedTensor")
      .def_property_readonly("path", PathOf)
      .def_property_readonly("name", [](const SavedTensor& s) { return Text(Dotted(s.path)); })
      .def_property_readonly("dtype", [](const SavedTensor& s) { return ToString(s.dtype); })
      .def_property_readonly(
          "shape", [](const SavedTensor& s) { return Numbers(s.shape.begin(), s.shape.end()); })
      .def_property_readonly("may_resize", [](const SavedTensor& s) { return s.leeway.resize; })
      .def("fits", [](const SavedTensor& s, const Numbers& shape) {
        return s.leeway.Allows(s.shape, DimsOf(shape));
      });
}

}  // namespace shardkeep::python
