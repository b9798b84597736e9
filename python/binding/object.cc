#include "shardkeep/binding/object.h"

#include <pybind11/stl.h>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/state/value_codec.h"

namespace shardkeep::python {
namespace {

Path PathFrom(py::handle keys) {
  Path path;
  for (const py::handle key : keys) {
    path.push_back(py::isinstance<py::int_>(key) ? Key(key.cast<int64_t>())
                                                 : Key(Utf8(py::str(key))));
  }
  return path;
}

py::tuple PathOf(const Path& path) {
  py::list keys;
  for (const Key& key : path) keys.append(KeyOf(key));
  return keys;
}

std::vector<std::string> NamesFrom(py::handle texts) {
  std::vector<std::string> names;
  for (const py::handle text : texts) names.push_back(Utf8(text));
  return names;
}

// The Python class `Saved`, which shows an adapter the engine's Saved. Valid only during one call
// of the adapter's `prepare`.
struct SavedView {
  const Saved& saved;
  Converter& converter;

  // Returns (steps, leaf) for each saved leaf under the path `keys`. A step is a key or, for a
  // position in a sequence, (index, whether the sequence is a tuple). A leaf is a SavedTensor, or
  // None for a plain value.
  py::list Leaves(const py::args& keys, bool only_own) const {
    py::list leaves;
    for (auto& [path, tensor] : saved.leaves(PathFrom(keys), only_own)) {
      const py::tuple steps(path.size());
      for (size_t i = 0; i < path.size(); ++i) {
        const Key& key = path[i];
        steps[i] = key.is_position()
                       ? py::make_tuple(key.number(), key.kind() == Key::Kind::kTupleIndex)
                       : KeyOf(key);
      }
      leaves.append(py::make_tuple(steps, std::move(tensor)));
    }
    return leaves;
  }

  py::list Tell(const py::args& keys) const {
    const Path path = PathFrom(keys);
    py::list told;
    for (const auto& [rest, value] : Check(Released([&] { return saved.tell(path); }))) {
      told.append(py::make_tuple(PathOf(rest), Check(converter.Lift(value))));
    }
    return told;
  }
};

class PythonObject final : public Stateful {
 public:
  PythonObject(Converter& converter, py::object adapter, std::string name)
      : converter_(converter),
        adapter_(std::move(adapter)),
        name_(std::move(name)),
        is_scheduler_(adapter_.attr("is_scheduler").cast<bool>()) {}

  absl::StatusOr<State> Capture() override {
    absl::StatusOr<State> state;
    SK_RETURN_IF_ERROR(InPython([&] { state = converter_.Lower(Ask("capture"), name_); }));
    return state;
  }

  absl::StatusOr<State> Prepare(const Saved& saved) override {
    absl::StatusOr<State> state;
    SK_RETURN_IF_ERROR(InPython([&] {
      state = converter_.LowerTemplate(Ask("prepare", SavedView{saved, converter_}), slot_, name_);
    }));
    return state;
  }

  absl::StatusOr<Remarks> Remark() override {
    Remarks remarks;
    SK_RETURN_IF_ERROR(InPython([&] {
      const py::object given = adapter_.attr("remarks");
      remarks.buffers = NamesFrom(given.attr("buffers"));
      remarks.gathers_spare = given.attr("gathers_spare").cast<bool>();
      remarks.takes_only_own = given.attr("takes_only_own").cast<bool>();
      for (const py::handle path : given.attr("spare")) remarks.spare.push_back(PathFrom(path));
      for (const py::handle note : given.attr("notes")) {
        const auto parts = note.cast<py::tuple>();
        const State value = Check(converter_.Lower(py::make_tuple(parts[2])));
        remarks.notes.push_back({PathFrom(parts[0]), Utf8(parts[1]),
                                 Check(EncodeValue(value.items()->at(0))).Joined()});
      }
    }));
    return remarks;
  }

  absl::Status Restore(State loaded) override {
    return InPython([&] { Ask("restore", Check(converter_.WriteBack(slot_, loaded))); });
  }

  Verdict Judge() override {
    Verdict verdict;
    Notify([&] {
      const py::object given = adapter_.attr("remarks");
      verdict = {NamesFrom(given.attr("missing")), NamesFrom(given.attr("unexpected"))};
    });
    return verdict;
  }

  std::vector<State::Tensor> SteppedParameters() override {
    std::vector<State::Tensor> tensors;
    Notify([&] {
      const State list = Check(converter_.Lower(Ask("stepped_parameters")));
      for (const State& item : *list.items()) {
        if (const auto* sharded = item.As<DTensor>()) tensors.push_back(sharded->array());
        if (const auto* plain = item.As<State::Tensor>()) tensors.push_back(*plain);
      }
    });
    return tensors;
  }

  bool IsScheduler() const override { return is_scheduler_; }

 private:
  template <typename... Arguments>
  py::object Ask(const char* method, const Arguments&... arguments) const {
    return adapter_.attr(method)(arguments...);
  }

  Converter& converter_;
  py::object adapter_;
  std::string name_;
  bool is_scheduler_;
  Slot slot_;
};

}  // namespace

std::unique_ptr<Stateful> MakeObject(Converter& converter, py::object adapter, std::string name) {
  return std::make_unique<PythonObject>(converter, std::move(adapter), std::move(name));
}

py::list NotesForPython(Converter& converter, const std::vector<Note>& notes) {
  py::list list;
  for (const auto& [path, topic, value] : notes) {
    list.append(py::make_tuple(PathOf(path), Text(topic),
                               Check(converter.Lift(Check(DecodeValue(value))))));
  }
  return list;
}

void DefineSaved(py::module_& module) {
  py::class_<SavedView>(module, "Saved")
      .def("tensors", [](const SavedView& view) { return view.saved.tensors; })
      .def("leaves", &SavedView::Leaves, py::arg("only_own") = false)
      .def("tell", &SavedView::Tell)
      .def("has", [](const SavedView& view,
                     const py::args& keys) { return view.saved.has(PathFrom(keys)); })
      .def("leaves_out", [](const SavedView& view,
                            const py::args& keys) { return view.saved.leaves_out(PathFrom(keys)); })
      .def("notes",
           [](const SavedView& view) { return NotesForPython(view.converter, view.saved.notes); })
      .def_property_readonly("forgives_mismatch",
                             [](const SavedView& view) { return view.saved.forgives_mismatch; })
      .def_property_readonly("versions", [](const SavedView& view) {
        return std::array{"unknown", "none", "first"}[static_cast<size_t>(view.saved.versions)];
      });

  py::class_<SavedTensor>(module, "SavedTensor")
      .def_property_readonly("path", [](const SavedTensor& s) { return PathOf(s.path); })
      .def_property_readonly("name", [](const SavedTensor& s) { return Text(Dotted(s.path)); })
      .def_property_readonly("dtype", [](const SavedTensor& s) { return ToString(s.dtype); })
      .def_property_readonly(
          "shape", [](const SavedTensor& s) { return std::vector(s.shape.begin(), s.shape.end()); })
      .def_property_readonly("may_resize", [](const SavedTensor& s) { return s.leeway.resize; })
      .def("fits", [](const SavedTensor& s, const std::vector<int64_t>& shape) {
        return s.leeway.Allows(s.shape, Dims(shape.begin(), shape.end()));
      });
}

}  // namespace shardkeep::python
