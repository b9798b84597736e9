// Reads and makes tensors through torch's stable C interface, the functions aoti_torch_* of the
// libtorch that the program has loaded. tensors.cc and backend.cc use it, because going through
// Python would double the time of a call on thousands of small tensors.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardkeep/binding/bridge.h"
#include "shardkeep/dcp/array.h"

namespace shardkeep::python {

struct TensorFacts {
  // torch's numbers for the dtype and the device. Their meanings must be asked of Python.
  int32_t dtype = 0;
  int32_t device_type = 0;
  int32_t device_index = 0;
  Dims shape;
  Dims strides;
  // Where the first element lies in the storage, in elements, and the storage's size in bytes.
  int64_t offset = 0;
  int64_t storage_size = 0;
};

// The C handles of a list of tensors. Needs the GIL throughout.
class TorchHandles {
 public:
  explicit TorchHandles(const py::list& tensors);
  TorchHandles(const TorchHandles&) = delete;
  TorchHandles& operator=(const TorchHandles&) = delete;
  ~TorchHandles();

  // Returns nullopt if tensor `i` has no strides or no storage, as a sparse or a nested one.
  std::optional<TensorFacts> FactsOf(size_t i) const;
  // Returns the address of the first element of tensor `i`, or null if torch has none. A
  // copy-on-write tensor gets memory of its own if it is to be written, and in older versions of
  // torch always.
  std::byte* AddressOf(size_t i, Access access) const;

 private:
  std::vector<void*> handles_;
};

// A new contiguous tensor, which has no Python object yet. Only Release needs the GIL.
class NewTensor {
 public:
  // Makes a tensor with the dtype and the device of `like`.
  static absl::StatusOr<NewTensor> Make(const TensorFacts& like, const Dims& shape);

  std::byte* data() const { return data_; }
  // Returns the tensor as a Python object, which then owns it.
  py::object Release() &&;

 private:
  struct Delete {
    void operator()(void* handle) const;
  };

  std::unique_ptr<void, Delete> handle_;
  std::byte* data_ = nullptr;
};

}  // namespace shardkeep::python
