// Defines MakeBackend for the extension: the tensors that a load makes, and its casts. The work
// that needs torch is done by shardkeep._new_tensors.
#include <pybind11/stl.h>

#include "shardkeep/base/huge_pages.h"
#include "shardkeep/binding/tensors.h"
#include "shardkeep/dcp/pipeline/float_caster.h"

namespace shardkeep::python {
namespace {

// A tensor that a load has made or, if Python could not make it, the error that opening it gives.
class NewArray final : public PythonArray {
 public:
  NewArray(Held object, absl::StatusOr<View> view)
      : object_(std::move(object)), view_(std::move(view)) {}

  py::object object() const override { return *object_; }
  absl::StatusOr<View> Open(Access /*access*/) const override { return view_; }
  void MarkChanged() const override {}

 private:
  Held object_;
  absl::StatusOr<View> view_;
};

// Keeps Python's record of one of the engine's threads until that thread ends. Python would
// otherwise make and destroy the record around each tensor, which takes longer than making the
// tensor.
class ThreadRecord {
 public:
  ThreadRecord() {
    if (PyGILState_GetThisThreadState() != nullptr) return;
    PyGILState_Ensure();
    state_ = PyEval_SaveThread();
  }
  ThreadRecord(const ThreadRecord&) = delete;
  ThreadRecord& operator=(const ThreadRecord&) = delete;
  ~ThreadRecord() {
    if (state_ == nullptr || Py_IsInitialized() == 0) return;
    PyEval_RestoreThread(state_);
    PyGILState_Release(PyGILState_UNLOCKED);
  }

 private:
  PyThreadState* state_ = nullptr;
};

class PythonBackend final : public Backend {
 public:
  State::Tensor Allocate(DType dtype, const Dims& shape) const override {
    View view{.dtype = dtype, .shape = shape, .strides = RowMajorStrides(shape)};
    thread_local const ThreadRecord record;
    Held object;
    const absl::Status status = InPython([&] {
      if (allocate_ == nullptr) allocate_ = Hold(Function("allocate"));
      const py::tuple made = (*allocate_)(ToString(dtype), std::vector(shape.begin(), shape.end()));
      object = Hold(made[0]);
      view.identity = object->ptr();
      view.data = static_cast<std::byte*>(PyLong_AsVoidPtr(py::object(made[1]).ptr()));
    });
    if (!status.ok()) return std::make_shared<NewArray>(nullptr, status);
    AskForHugePages(view.data, Volume(shape) * SizeOf(dtype));
    return std::make_shared<NewArray>(std::move(object), std::move(view));
  }

  bool Cast(const std::byte* from, DType from_type, std::byte* to, DType to_type,
            int64_t count) const override {
    if (IsOrdinaryFloat(from_type) && IsOrdinaryFloat(to_type)) {
      return FloatCaster().Cast(from, from_type, to, to_type, count);
    }
    const auto memory = [&](const std::byte* data, DType dtype) {
      return py::memoryview::from_memory(const_cast<std::byte*>(data), count * SizeOf(dtype),
                                         /*readonly=*/false);
    };
    std::optional<double> limit = OverflowLimit(to_type);
    if (*limit >= OverflowLimit(from_type)) limit.reset();
    bool fits = false;
    Notify([&] {
      fits = Function("cast")(memory(from, from_type), ToString(from_type), memory(to, to_type),
                              ToString(to_type), limit)
                 .cast<bool>();
    });
    return fits;
  }

 private:
  static py::object Function(const char* name) {
    return py::module_::import("shardkeep._new_tensors").attr(name);
  }

  mutable Held allocate_;
};

}  // namespace
}  // namespace shardkeep::python

std::unique_ptr<shardkeep::Backend> shardkeep::MakeBackend() {
  return std::make_unique<python::PythonBackend>();
}
