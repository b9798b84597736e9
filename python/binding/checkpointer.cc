// Defines the Checkpointer class of shardkeep._core, which shardkeep._checkpointer wraps, and
// passes the engine's callbacks on to Python functions.
#include <pybind11/stl.h>

#include "shardkeep/base/status.h"
#include "shardkeep/binding/reports.h"
#include "shardkeep/binding/targets.h"

namespace shardkeep::python {
namespace {

class PyCheckpointer {
 public:
  PyCheckpointer(py::handle call, const py::dict& given) {
    Arguments arguments(call, given);
    const auto root = arguments.Take<Location>("root", "");
    CheckpointerOptions options = arguments.ForCheckpointer();
    Arguments methods(call, py::dict());
    arguments.Note("callbacks", InPython([&] {
                     methods = Arguments(call, (*arguments.Take<Held>("_callbacks"))());
                   }));
    options.callbacks = TakeCallbacks(methods);
    arguments.Note("callbacks", methods.Finish());
    arguments.RefuseIfMistaken();
    run_ = std::make_unique<Checkpointer>(
        Check(Released([&] { return Checkpointer::Open(root, std::move(options)); })));
  }
  PyCheckpointer(const PyCheckpointer&) = delete;
  PyCheckpointer& operator=(const PyCheckpointer&) = delete;

  ~PyCheckpointer() { Destroy(); }

  // Releases the GIL, because destroying the Checkpointer waits for threads that may need it.
  void Destroy() {
    PyThreadState* const thread = PyEval_SaveThread();
    run_ = nullptr;
    PyEval_RestoreThread(thread);
  }

  SaveHandle Save(py::handle call, py::handle state, const py::dict& given) {
    const Converter::Lease converter(call);
    current_ = {call, state, &*converter};
    Arguments arguments(call, given);
    const auto step = arguments.Take<int64_t>("step");
    SaveDetails details;
    arguments.Take("epoch", details.epoch);
    arguments.Take("tag", details.tag);
    arguments.Take("metrics", details.metrics);
    arguments.Take("pinned", details.pinned);
    arguments.Take("exported", details.exported);
    const State lowered = ToSave(*converter, state, arguments);
    current_.mistake = arguments.Finish();
    return Check(Released([&] { return run().Save(lowered, step, std::move(details)); }));
  }

  py::object Resume(py::handle call, py::handle state, const py::dict& given) {
    const Converter::Lease converter(call);
    current_ = {call, state, &*converter};
    Arguments arguments(call, given);
    ResumeOptions options = arguments.ForResume(*converter);
    Target target(call, *converter, state, arguments);
    target.Attach(options.load);
    target.Attach(options.initial_rules);
    arguments.RefuseIfMistaken();
    return ReportOf(Check(Released([&] { return run().Resume(target.state(), options); })), call);
  }

  int IsDue(int64_t step) {
    return static_cast<int>(Check(Released([&] { return run().IsDue(step); })));
  }
  void Pin(int64_t step, bool pinned) {
    Check(Released([&] { return run().Pin(step, pinned); }));
  }
  void WaitStaged() {
    Released([&] { run().WaitStaged(); });
  }
  void Wait() {
    Check(Released([&] { return run().Wait(); }));
  }
  void Close(bool after_error) {
    if (run_ == nullptr) return;
    Check(Released([&] { return after_error ? run().CloseAfterError() : run().Close(); }));
  }
  std::vector<int64_t> Steps() {
    return Check(Released([&] { return run().Steps(); }));
  }
  py::list Checkpoints() {
    return ReportOf(Check(Released([&] { return run().Checkpoints(); })));
  }

 private:
  // The Save or Resume that is under way, for the callbacks that run during it.
  struct Current {
    py::handle call;
    py::handle state;
    Converter* converter = nullptr;
    absl::Status mistake;
  };

  Checkpointer& run() const {
    if (run_ == nullptr) throw std::runtime_error("the Checkpointer has ended with the program");
    return *run_;
  }

  absl::Status CaptureExtras(const py::object& callback, const Label& label, Map& extras) const {
    SK_RETURN_IF_ERROR(current_.mistake);
    return InPython([&] {
      const py::dict added;
      callback(ReportOf(label), current_.state, added);
      extras = LowerParts(added);
    });
  }

  Map LowerParts(const py::dict& parts) const {
    State lowered = Check(current_.converter->Lower(parts));
    if (lowered.As<Map>() == nullptr) {
      Raise(absl::InvalidArgumentError("its keys must be strings or integers"));
    }
    return std::move(*lowered.As<Map>());
  }

  Callbacks TakeCallbacks(Arguments& arguments) {
    Callbacks on;
    if (const Held f = arguments.Take<Held>("on_save_start")) {
      on.on_save_start = [f](const Label& label) {
        return InPython([&] { (*f)(ReportOf(label)); });
      };
    }
    if (const Held f = arguments.Take<Held>("on_state_captured")) {
      on.on_state_captured = [this, f](const Label& label, const State& /*state*/, Map& extras) {
        return CaptureExtras(*f, label, extras);
      };
    }
    if (const Held f = arguments.Take<Held>("on_save_returned")) {
      on.on_save_returned = [f](const Label& label) { Notify([&] { (*f)(ReportOf(label)); }); };
    }
    if (const Held f = arguments.Take<Held>("on_committed")) {
      on.on_committed = [f](const Label& label, const SaveReport& report) {
        Notify([&] { (*f)(ReportOf(label), ReportOf(report)); });
      };
    }
    if (const Held f = arguments.Take<Held>("on_failed")) {
      on.on_failed = [f](const Label& label, const absl::Status& failure) {
        Notify([&] { (*f)(ReportOf(label), ErrorOf(failure)); });
      };
    }
    if (const Held f = arguments.Take<Held>("on_load_start")) {
      on.on_load_start = [this, f](Map& supplied) {
        return InPython([&] {
          const py::object parts = (*f)();
          if (py::hasattr(parts, "items")) supplied = LowerParts(py::dict(parts.attr("items")()));
        });
      };
    }
    if (const Held f = arguments.Take<Held>("on_state_read")) {
      on.on_state_read = [this, f](State& /*state*/, const Map& extras) {
        return InPython([&] { (*f)(current_.state, Check(current_.converter->Lift(extras))); });
      };
    }
    if (const Held f = arguments.Take<Held>("on_load_end")) {
      on.on_load_end = [this, f](const ResumeResult& result) {
        Notify([&] { (*f)(ReportOf(result, current_.call)); });
      };
    }
    return on;
  }

  Current current_;
  std::unique_ptr<Checkpointer> run_;
};

}  // namespace

void DefineCheckpointer(py::module_& module) {
  module.def("preemption_signal", PreemptionSignal);
  py::class_<PyCheckpointer>(module, "Checkpointer")
      .def(py::init<py::handle, const py::dict&>())
      .def("save", &PyCheckpointer::Save)
      .def("resume", &PyCheckpointer::Resume)
      .def("is_due", &PyCheckpointer::IsDue)
      .def("pin", &PyCheckpointer::Pin)
      .def("wait_staged", &PyCheckpointer::WaitStaged)
      .def("wait", &PyCheckpointer::Wait)
      .def("destroy", &PyCheckpointer::Destroy)
      .def("close", &PyCheckpointer::Close)
      .def("steps", &PyCheckpointer::Steps)
      .def("checkpoints", &PyCheckpointer::Checkpoints);
}

}  // namespace shardkeep::python
