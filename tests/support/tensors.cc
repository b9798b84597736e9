#include "support/tensors.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

namespace shardkeep::testing {
namespace {

at::IntArrayRef Sizes(const Dims& dims) { return {dims.data(), dims.size()}; }

}  // namespace

State::Tensor Zeros(const Dims& shape, DType dtype) {
  return DTensor::Zeros(dtype, Sharding::OnMesh(shape, Mesh::Line(1), {Replicate()}), 0)
      .value()
      .array();
}

State::Tensor Of(const Numbers& numbers, const std::optional<Dims>& shape, DType dtype) {
  State::Tensor result = Zeros(shape.value_or(Dims{std::ssize(numbers)}), dtype);
  State(result).tensor().view(-1).copy_(at::tensor(at::ArrayRef<double>(numbers), at::kDouble));
  return result;
}

State::Tensor Strided(const State::Tensor& base, const Dims& shape, const Dims& strides,
                      int64_t offset) {
  // The view is built by hand, because a LibTorch for the CPU has no operators for CUDA tensors.
  const at::Tensor old = State(base).tensor();
  const at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(old.storage()),
                                                                   old.key_set(), old.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(Sizes(shape), Sizes(strides), offset);
  return *State(view).As<State::Tensor>();
}

Numbers NumbersOf(const State& tensor) {
  const at::Tensor flat = tensor.tensor().detach().to(at::kDouble).contiguous();
  return {flat.const_data_ptr<double>(), flat.const_data_ptr<double>() + flat.numel()};
}

View ViewOf(const State& tensor) {
  return (*State(tensor.tensor()).As<State::Tensor>())->Open(Access::kRead).value();
}

DTensor Counting(const Sharding& sharding, int rank, double base) {
  const at::Tensor whole = at::arange(Volume(sharding.shape()), at::kFloat).add(base);
  return DTensor::Slice(whole.view(Sizes(sharding.shape())), sharding, rank).value();
}

DTensor Blank(const Sharding& sharding, int rank) {
  return DTensor::Zeros(DType::kFloat32, sharding, rank).value();
}

}  // namespace shardkeep::testing
