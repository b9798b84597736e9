// Defines MakeBackend for the extension: the tensors that a load makes, and its casts. The work
// that needs torch is done by shardkeep._new_tensors.
#include <pybind11/stl.h>

#include <map>

#include "shardkeep/base/huge_pages.h"
#include "shardkeep/base/status.h"
#include "shardkeep/binding/tensors.h"
#include "shardkeep/binding/torch_handles.h"
#include "shardkeep/dcp/pipeline/float_caster.h"

namespace shardkeep::python {
namespace {

// A tensor that a load has made or, if it could not be made, the error that opening it gives.
struct NewArray final : PythonArray {
  py::object object() const override {
    if (auto made = std::exchange(tensor, std::nullopt)) held = Hold(std::move(*made).Release());
    return *held;
  }
  absl::StatusOr<View> Open(Access /*access*/) const override { return view; }
  void MarkChanged() const override {}

  // `tensor` moves into `held` when Python first asks for it.
  mutable std::optional<NewTensor> tensor;
  mutable Held held;
  absl::StatusOr<View> view;
};

class PythonBackend final : public Backend {
 public:
  State::Tensor Allocate(DType dtype, const Dims& shape) const override {
    auto array = std::make_shared<NewArray>();
    const absl::StatusOr<std::byte*> data = Fill(*array, dtype, shape);
    if (!data.ok()) {
      array->view = data.status();
      return array;
    }
    AskForHugePages(*data, Volume(shape) * SizeOf(dtype));
    array->view = View{*data, dtype, shape, RowMajorStrides(shape), array.get()};
    return array;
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

  // Gives `array` its tensor, and returns the tensor's address. Python makes the first tensor of
  // each dtype, and all of NumPy's arrays. The others are made like the first, without the GIL.
  absl::StatusOr<std::byte*> Fill(NewArray& array, DType dtype, const Dims& shape) const {
    if (const auto first = firsts_.find(dtype); first != firsts_.end()) {
      SK_ASSIGN_OR_RETURN(array.tensor, NewTensor::Make(first->second, shape));
      return array.tensor->data();
    }
    void* data = nullptr;
    SK_RETURN_IF_ERROR(InPython([&] {
      const py::tuple made =
          Function("allocate")(ToString(dtype), std::vector(shape.begin(), shape.end()));
      array.held = Hold(made[0]);
      data = PyLong_AsVoidPtr(py::object(made[1]).ptr());
      // torch prints a warning when it makes a tensor of complex numbers of 4 bytes.
      if (!IsOrdinaryTensor(made[0]) || (IsComplex(dtype) && SizeOf(dtype) == 4)) return;
      if (const auto facts = TorchHandles(py::make_tuple(made[0])).FactsOf(0))
        firsts_[dtype] = *facts;
    }));
    return static_cast<std::byte*>(data);
  }

  mutable std::map<DType, TensorFacts> firsts_;
};

}  // namespace
}  // namespace shardkeep::python

std::unique_ptr<shardkeep::Backend> shardkeep::MakeBackend() {
  return std::make_unique<python::PythonBackend>();
}
