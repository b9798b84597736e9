#include "shardkeep/binding/tensors.h"

#include <torch/csrc/autograd/python_variable.h>

namespace shardkeep::python {
namespace {

const at::Tensor& Unpack(py::handle tensor) {
  if (!THPVariable_Check(tensor.ptr())) Raise(absl::InvalidArgumentError("it is no tensor"));
  return THPVariable_Unpack(tensor.ptr());
}

class OwnedWatch final : public Watch {
 public:
  OwnedWatch(std::unique_ptr<Watch> local, c10::VariableVersion counter)
      : local_(std::move(local)), counter_(std::move(counter)) {}

  bool Changed() const override {
    return counter_.current_version() != version_ || local_->Changed();
  }

 private:
  std::unique_ptr<Watch> local_;
  c10::VariableVersion counter_;
  uint32_t version_ = counter_.current_version();
};

// A local tensor together with the version counter of its owner (see ArrayOf).
class OwnedArray final : public Array {
 public:
  OwnedArray(State::Tensor local, c10::VariableVersion counter)
      : local_(std::move(local)), counter_(std::move(counter)) {}

  absl::StatusOr<View> Open(Access access) const override { return local_->Open(access); }

  void MarkChanged() const override {
    local_->MarkChanged();
    counter_.bump();
  }

  std::unique_ptr<Watch> StartWatch() const override {
    std::unique_ptr<Watch> local = local_->StartWatch();
    if (local == nullptr) return nullptr;
    return std::make_unique<OwnedWatch>(std::move(local), counter_);
  }

 private:
  State::Tensor local_;
  mutable c10::VariableVersion counter_;
};

}  // namespace

bool IsOrdinaryTensor(py::handle object) {
  if (!THPVariable_CheckExact(object.ptr())) return false;
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  return tensor.layout() == c10::kStrided && !tensor.is_quantized();
}

State::Tensor ArrayOf(py::handle tensor, py::handle owner) {
  State state(Unpack(tensor));
  State::Tensor& local = *state.As<State::Tensor>();
  if (!owner || owner.is_none()) return std::move(local);
  const c10::VariableVersion& counter = Unpack(owner).unsafeGetTensorImpl()->version_counter();
  if (!counter.enabled()) return std::move(local);
  return std::make_shared<OwnedArray>(std::move(local), counter);
}

Dims ShapeOf(py::handle tensor) {
  const at::IntArrayRef sizes = Unpack(tensor).sizes();
  return {sizes.begin(), sizes.end()};
}

py::object TensorOf(const State& state) {
  PyObject* tensor = THPVariable_Wrap(state.tensor());
  if (tensor == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(tensor);
}

}  // namespace shardkeep::python
