// Defines the extension module shardkeep._core and its free functions, such as save and load, which
// the Python package calls. Most take the shardkeep._dispatch.Call, the call's states if it has
// any, and a dict of the other arguments.
#include <pybind11/stl.h>

#include "shardkeep/binding/object.h"
#include "shardkeep/binding/reports.h"
#include "shardkeep/binding/targets.h"
#include "shardkeep/dcp/checkpoint.h"
#include "shardkeep/dcp/export/selection.h"
#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/dcp/transfer.h"

namespace shardkeep::python {
namespace {

py::object PySave(py::handle call, py::handle state, const py::dict& given) {
  const Converter::Lease converter(call);
  Arguments arguments(call, given);
  const auto path = arguments.Take<Location>("path", "");
  const SaveOptions options = arguments.ForSave(false);
  const State lowered = ToSave(*converter, state, arguments);
  return ReportOf(Check(Released([&] { return Save(lowered, path, options); })));
}

SaveHandle PySaveAsync(py::handle call, py::handle state, const py::dict& given) {
  const Converter::Lease converter(call);
  Arguments arguments(call, given);
  const auto path = arguments.Take<Location>("path", "");
  const SaveOptions options = arguments.ForSave(true);
  const State lowered = ToSave(*converter, state, arguments);
  return Check(Released([&] { return SaveAsync(lowered, path, options); }));
}

// Returns the result of a read or a gather as Python objects, in which each module's state_dict has
// its `_metadata`.
py::object LiftWhole(Converter& converter, const State& state, const std::vector<Note>& notes) {
  return py::module_::import("shardkeep._versions")
      .attr("attach")(Check(converter.Lift(state)), NotesForPython(converter, notes));
}

py::object PyRead(py::handle call, const py::dict& given) {
  const Converter::Lease converter(call);
  Arguments arguments(call, given);
  const auto path = arguments.Take<Location>("path", "");
  std::vector<Note> notes;
  const ReadOptions options{arguments.TakeChoice("keys"), arguments.Run(),
                            arguments.Take<OnDiffering>("on_differing"), &notes};
  Check(arguments.Finish());
  return LiftWhole(*converter, Check(Released([&] { return Read(path, options); })), notes);
}

py::object PyExport(py::handle call, py::handle state, const py::dict& given) {
  const Converter::Lease converter(call);
  Arguments arguments(call, given);
  const auto path = arguments.Take<Location>("path", "");
  const Held configs = arguments.Take<Held>("_configs");
  ExportOptions options = arguments.ForExport();
  if (options.format.value_or(FormatOf(path, Format::kHuggingFace)) == Format::kHuggingFace) {
    std::map<std::string, std::string> found;
    arguments.Note("assets", InPython([&] { found = (*configs)().cast<decltype(found)>(); }));
    options.assets.merge(found);
  }
  const State lowered = arguments.Unless(converter->Lower(state));
  arguments.RefuseIfMistaken();
  return ReportOf(Check(Released([&] { return Export(lowered, path, options); })));
}

py::object PyConvert(py::handle call, const py::dict& given) {
  Arguments arguments(call, given);
  const auto source = arguments.Take<Location>("src", "");
  const auto destination = arguments.Take<Location>("dst", "");
  const ExportOptions options = arguments.ForExport();
  arguments.RefuseIfMistaken();
  return ReportOf(Check(Released([&] { return Convert(source, destination, options); })));
}

py::object PyVerify(py::handle call, const py::dict& given) {
  Arguments arguments(call, given);
  const auto path = arguments.Take<Location>("path", "");
  const ToolOptions options{arguments.comm(), arguments.Run()};
  const VerifyScope scope{arguments.Take<bool>("finite"), arguments.Take<bool>("all")};
  arguments.RefuseIfMistaken();
  return ReportOf(Check(Released([&] { return Verify(path, options, scope); })));
}

py::object PyDiff(py::handle call, const py::dict& given) {
  Arguments arguments(call, given);
  const auto first = arguments.Take<Location>("first", "");
  const auto second = arguments.Take<Location>("second", "");
  const ToolOptions options{arguments.comm(), arguments.Run()};
  const DiffScope scope{arguments.Take<bool>("stats")};
  arguments.RefuseIfMistaken();
  return ReportOf(Check(Released([&] { return Diff(first, second, options, scope); })));
}

py::object PyCopy(py::handle call, const py::dict& given) {
  Arguments arguments(call, given);
  const auto source = arguments.Take<Location>("src", "");
  const auto destination = arguments.Take<Location>("dst", "");
  const ToolOptions options{arguments.comm(), arguments.Run()};
  arguments.RefuseIfMistaken();
  return ReportOf(Check(Released([&] { return Copy(source, destination, options); })));
}

py::object PyInspect(py::handle call, const py::dict& given) {
  Arguments arguments(call, given);
  const auto path = arguments.Take<Location>("path", "");
  const ToolOptions options{arguments.comm(), arguments.Run()};
  const InspectScope scope{arguments.TakeChoice("keys"),
                           arguments.Take<std::optional<int>>("depth"),
                           arguments.Take<bool>("stats")};
  if (scope.stats) arguments.RefuseIfMistaken();
  Check(arguments.Finish());
  return ReportOf(Check(Released([&] { return Inspection::Of(path, scope, options); })));
}

py::object PyListCheckpoints(py::handle call, const py::dict& given) {
  Arguments arguments(call, given);
  const auto root = arguments.Take<Location>("root", "");
  const auto local = arguments.Take<std::optional<Location>>("local");
  Check(arguments.Finish());
  return ReportOf(Check(Released([&] { return ListCheckpoints(root, local); })));
}

py::object PyPrune(py::handle call, const py::dict& given) {
  Arguments arguments(call, given);
  const auto root = arguments.Take<Location>("root", "");
  const Retention retention = arguments.ForRetention();
  const PruneOptions options{arguments.Take<bool>("unfinished"), arguments.Take<bool>("dry_run"),
                             arguments.Take<std::optional<Location>>("local")};
  Check(arguments.Finish());
  return ReportOf(Check(Released([&] { return Prune(root, retention, options); })));
}

py::object PyGather(py::handle call, py::handle state, const py::dict& given) {
  const Converter::Lease converter(call);
  Arguments arguments(call, given);
  std::vector<Note> notes;
  GatherOptions options = arguments.ForGather();
  options.notes = &notes;
  const State lowered = arguments.Unless(converter->Lower(state));
  arguments.RefuseIfMistaken();
  return LiftWhole(*converter, Check(Released([&] { return Gather(lowered, options); })), notes);
}

using Fill = absl::FunctionRef<absl::StatusOr<LoadReport>(State&, const LoadOptions&)>;

// The part that load, scatter and reshard share: takes the load options, converts `state`, calls
// `fill` without the GIL, and returns the report.
py::object FillWith(py::handle call, Converter& converter, py::handle state, Arguments& arguments,
                    Fill fill) {
  LoadOptions options = arguments.LoadRules(converter);
  options.comm = arguments.comm();
  options.run = arguments.Run();
  Target target(call, converter, state, arguments);
  target.Attach(options);
  arguments.RefuseIfMistaken();
  return ReportOf(Check(Released([&] { return fill(target.state(), options); })), call);
}

py::object PyLoad(py::handle call, py::handle state, const py::dict& given) {
  const Converter::Lease converter(call);
  Arguments arguments(call, given);
  const auto path = arguments.Take<Location>("path", "");
  return FillWith(call, *converter, state, arguments,
                  [&](State& into, const LoadOptions& rules) { return Load(into, path, rules); });
}

template <auto kTransfer>
py::object PyTransfer(py::handle call, py::handle state, py::handle source, const py::dict& given) {
  const Converter::Lease converter(call);
  Arguments arguments(call, given);
  const State from = arguments.Unless(converter->Lower(source));
  call.attr("end_source")();
  return FillWith(call, *converter, state, arguments, [&](State& into, const LoadOptions& rules) {
    return kTransfer(into, from, rules);
  });
}

}  // namespace

void DefineCalls(py::module_& module) {
#ifdef SHARDKEEP_WITH_S3
  module.attr("HAS_S3") = true;
#else
  module.attr("HAS_S3") = false;
#endif
  module.def("scheme_of", [](const std::string& path) { return std::string(SchemeOf(path)); });
  module.def("save", PySave);
  module.def("async_save", PySaveAsync);
  module.def("load", PyLoad);
  module.def("read", PyRead);
  module.def("export", PyExport);
  module.def("convert", PyConvert);
  module.def("inspect", PyInspect);
  module.def("verify", PyVerify);
  module.def("diff", PyDiff);
  module.def("copy", PyCopy);
  module.def("list_checkpoints", PyListCheckpoints);
  module.def("prune", PyPrune);
  module.def("gather", PyGather);
  module.def("scatter", PyTransfer<Scatter>);
  module.def("reshard", PyTransfer<Reshard>);
  module.def("finish_saves", [](const std::shared_ptr<Communicator>& comm) {
    Check(Released([&] { return FinishSaves(comm); }));
  });
  module.def("await_all_saves", [] { Released(PendingSave::AwaitAll); });

  py::class_<SaveHandle>(module, "SaveHandle")
      .def("wait_staged", [](const SaveHandle& save) { Released([&] { save.WaitStaged(); }); })
      .def("done", &SaveHandle::Done, py::call_guard<py::gil_scoped_release>())
      .def("result",
           [](const SaveHandle& save) {
             return ReportOf(Check(Released([&] { return save.Result(); })));
           })
      .def("peek", [](const SaveHandle& save) {
        return ReportOf(Check(Released([&] { return save.Peek(); })));
      });
}

}  // namespace shardkeep::python

PYBIND11_MODULE(_core, module) {
  shardkeep::python::DefineRanks(module);
  shardkeep::python::DefineShardings(module);
  shardkeep::python::DefineSaved(module);
  shardkeep::python::DefineCalls(module);
  shardkeep::python::DefineCheckpointer(module);
}
