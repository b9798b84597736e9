#include "shardkeep/binding/torch_handles.h"

#include <algorithm>

#include "shardkeep/base/dynamic_library.h"

// These declarations only give the functions' types. Each function returns 0 for success.
// NOLINTBEGIN(readability-identifier-naming): torch names them.
extern "C" {
int32_t aoti_torch_delete_tensor_object(void* tensor);
int32_t aoti_torch_empty_strided(int64_t dimensions, const int64_t* sizes, const int64_t* strides,
                                 int32_t dtype, int32_t device_type, int32_t device_index,
                                 void** tensor);
int32_t aoti_torch_get_data_ptr(void* tensor, void** address);
int32_t aoti_torch_get_device_index(void* tensor, int32_t* index);
int32_t aoti_torch_get_device_type(void* tensor, int32_t* type);
int32_t aoti_torch_get_dim(void* tensor, int64_t* dimensions);
int32_t aoti_torch_get_dtype(void* tensor, int32_t* dtype);
int32_t aoti_torch_get_sizes(void* tensor, int64_t** sizes);
int32_t aoti_torch_get_storage_offset(void* tensor, int64_t* elements);
int32_t aoti_torch_get_storage_size(void* tensor, int64_t* bytes);
int32_t aoti_torch_get_strides(void* tensor, int64_t** strides);
}
// NOLINTEND(readability-identifier-naming)

#define SK_TORCH(name) SK_ADDRESS_IN(TorchLibrary(), aoti_torch_##name)

namespace shardkeep::python {
namespace {

DynamicLibrary& TorchLibrary() {
  static auto& library =
      *new DynamicLibrary("torch 2.5 or later", {"libtorch_cpu.so"}, "aoti_torch_get_storage_size");
  return library;
}

}  // namespace

TorchHandles::TorchHandles(const py::list& tensors) {
  Check(TorchLibrary().Open());
  const py::list capsules =
      py::module_::import("torch._C._aoti").attr("unsafe_alloc_void_ptrs_from_tensors")(tensors);
  handles_.reserve(capsules.size());
  for (const py::handle capsule : capsules)
    handles_.push_back(PyCapsule_GetPointer(capsule.ptr(), nullptr));
}

TorchHandles::~TorchHandles() {
  for (void* handle : handles_) SK_TORCH(delete_tensor_object)(handle);
}

std::optional<TensorFacts> TorchHandles::FactsOf(size_t i) const {
  void* const tensor = handles_[i];
  TensorFacts facts;
  int64_t dimensions = 0;
  int64_t* shape = nullptr;
  int64_t* strides = nullptr;
  if (SK_TORCH(get_storage_size)(tensor, &facts.storage_size) != 0 ||
      SK_TORCH(get_sizes)(tensor, &shape) != 0 || SK_TORCH(get_strides)(tensor, &strides) != 0 ||
      SK_TORCH(get_dim)(tensor, &dimensions) != 0 ||
      SK_TORCH(get_storage_offset)(tensor, &facts.offset) != 0 ||
      SK_TORCH(get_dtype)(tensor, &facts.dtype) != 0 ||
      SK_TORCH(get_device_type)(tensor, &facts.device_type) != 0 ||
      SK_TORCH(get_device_index)(tensor, &facts.device_index) != 0) {
    return std::nullopt;
  }
  facts.shape.assign(shape, shape + dimensions);
  facts.strides.assign(strides, strides + dimensions);
  return facts;
}

std::byte* TorchHandles::AddressOf(size_t i, Access access) const {
  using Getter = decltype(&aoti_torch_get_data_ptr);
  static const auto to_read =
      reinterpret_cast<Getter>(TorchLibrary().FindIfThere("torch_get_const_data_ptr"));
  const Getter get =
      access == Access::kRead && to_read != nullptr ? to_read : SK_TORCH(get_data_ptr);
  void* data = nullptr;
  return get(handles_[i], &data) == 0 ? static_cast<std::byte*>(data) : nullptr;
}

absl::StatusOr<NewTensor> NewTensor::Make(const TensorFacts& like, const Dims& shape) {
  // torch counts a dimension of size 0 as one of size 1 in a contiguous tensor's strides.
  Dims sizes = shape;
  std::ranges::replace(sizes, 0, 1);
  void* handle = nullptr;
  void* data = nullptr;
  NewTensor made;
  if (SK_TORCH(empty_strided)(std::ssize(shape), shape.data(), RowMajorStrides(sizes).data(),
                              like.dtype, like.device_type, like.device_index, &handle) == 0) {
    made.handle_.reset(handle);
  }
  if (made.handle_ == nullptr || SK_TORCH(get_data_ptr)(handle, &data) != 0) {
    return absl::ResourceExhaustedError("torch has no memory for a new tensor");
  }
  made.data_ = static_cast<std::byte*>(data);
  return made;
}

// torch's function for a single tensor never frees the handle. The one for a list does.
py::object NewTensor::Release() && {
  static const py::handle adopt =
      py::object(
          py::module_::import("torch._C._aoti").attr("alloc_tensors_by_stealing_from_void_ptrs"))
          .release();
  return py::list(adopt(py::make_tuple(py::capsule(handle_.release()))))[0];
}

void NewTensor::Delete::operator()(void* handle) const { SK_TORCH(delete_tensor_object)(handle); }

}  // namespace shardkeep::python
