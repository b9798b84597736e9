#include "shardkeep/binding/tensors.h"

#include <algorithm>
#include <map>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/region.h"

#ifdef SHARDKEEP_WITH_CUDA
#include "shardkeep/dcp/cuda/cuda_device.h"
#endif

namespace shardkeep::python {
namespace {

// Returns the Python string for the attribute `name`, which is made only once. Making it for each
// of thousands of tensors would double the time that they take.
#define SK_NAME(name)                                                    \
  ([] {                                                                  \
    static PyObject* const interned = PyUnicode_InternFromString(#name); \
    return py::handle(interned);                                         \
  }())

py::object CallMethod(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

bool IsTrue(const py::object& flag) { return flag.ptr() == Py_True; }

int64_t NumberOf(py::handle integer) {
  const int64_t number = PyLong_AsLongLong(integer.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return number;
}

Dims DimsIn(const py::tuple& numbers) {
  Dims dims;
  for (const py::handle number : numbers) dims.push_back(NumberOf(number));
  return dims;
}

// The objects of torch that tensors are compared with.
struct Torch {
  // Returns null if the program has not imported torch, and so has no tensors.
  static Torch* Get() {
    static Torch* known = nullptr;
    if (known != nullptr) return known;
    const py::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (module && !module.is_none()) known = new Torch{py::reinterpret_borrow<py::object>(module)};
    return known;
  }

  std::optional<DType> DTypeOf(const py::object& dtype) {
    for (const auto& [theirs, ours] : dtypes) {
      if (theirs.is(dtype)) return ours;
    }
    const std::string name = py::str(dtype);
    return dtypes.emplace_back(dtype, DTypeNamed(std::string(absl::StripPrefix(name, "torch."))))
        .second;
  }

  py::object module;
  py::object tensor = module.attr("Tensor");
  py::object parameter = module.attr("nn").attr("Parameter");
  py::object strided = module.attr("strided");
  // Asking for a mutable address copies a copy-on-write tensor, which a save should not do. Older
  // versions of torch give no other address.
  py::handle address_to_read =
      py::hasattr(tensor, "const_data_ptr") ? SK_NAME(const_data_ptr) : SK_NAME(data_ptr);
  std::vector<std::pair<py::object, std::optional<DType>>> dtypes;
};

// The caller's current stream on each GPU, by CUDA's index.
using Streams = std::map<int, void*>;

// Sets the device and the stream of `view`, for a tensor that is not in host memory.
absl::Status FindGpu(py::handle tensor, [[maybe_unused]] Streams& streams,
                     [[maybe_unused]] View& view) {
  if (IsTrue(tensor.attr(SK_NAME(is_meta)))) {
    return absl::InvalidArgumentError("a tensor on the meta device has no data");
  }
  const auto refuse = [&](const char* reason) {
    return absl::UnimplementedError(
        absl::StrCat("the tensor is on ", Utf8(py::str(tensor.attr("device"))), ", and ", reason));
  };
  if (!IsTrue(tensor.attr(SK_NAME(is_cuda))))
    return refuse("only CPU and CUDA tensors are supported");
#ifdef SHARDKEEP_WITH_CUDA
  const int index = CallMethod(tensor, SK_NAME(get_device)).cast<int>();
  SK_ASSIGN_OR_RETURN(view.device, CudaDevice(index));
  if (!streams.contains(index)) {
    const py::object stream = Torch::Get()->module.attr("cuda").attr("current_stream")(index);
    streams[index] = PyLong_AsVoidPtr(stream.attr("cuda_stream").ptr());
  }
  view.stream = streams[index];
  return absl::OkStatus();
#else
  return refuse("Shardkeep was built without the headers of CUDA or NCCL");
#endif
}

}  // namespace

class TensorTable::Entry final : public PythonArray {
 public:
  Entry(TensorTable& table, py::object tensor, py::object owner, Access access)
      : table_(table), tensor_(std::move(tensor)), owner_(std::move(owner)), access_(access) {}

  py::object object() const override { return tensor_; }

  absl::StatusOr<View> Open(Access access) const override {
    if (access == Access::kWrite && access_ != access) {
      return absl::InternalError("a tensor that was given to be read cannot be loaded into");
    }
    if (!opened_ && described_in_ != table_.epoch_) SK_RETURN_IF_ERROR(table_.DescribeUnopened());
    opened_ = true;
    return view_;
  }

  void MarkChanged() const override { table_.marked_.push_back(this); }
  std::unique_ptr<Watch> StartWatch() const override;

 private:
  friend class TensorTable;

  absl::StatusOr<View> Describe(Streams& streams) {
    Torch& torch = *Torch::Get();
    if (!torch.strided.is(tensor_.attr(SK_NAME(layout))) ||
        IsTrue(tensor_.attr(SK_NAME(is_nested)))) {
      return absl::UnimplementedError("sparse, nested and quantized tensors are not supported");
    }
    const py::object theirs = tensor_.attr(SK_NAME(dtype));
    const std::optional<DType> dtype = torch.DTypeOf(theirs);
    if (!dtype) {
      return absl::UnimplementedError("the dtype " + Utf8(py::str(theirs)) + " is not supported");
    }
    View view{.dtype = *dtype, .identity = tensor_.ptr()};
    if (!IsTrue(tensor_.attr(SK_NAME(is_cpu)))) SK_RETURN_IF_ERROR(FindGpu(tensor_, streams, view));
    view.shape = ShapeOf(tensor_);
    view.strides = DimsIn(CallMethod(tensor_, SK_NAME(stride)));
    if (std::ranges::count(view.shape, 0) > 0) return view;

    // FSDP frees the storage of parameters and keeps their shapes.
    storage_ = CallMethod(tensor_, SK_NAME(untyped_storage));
    const int64_t end =
        NumberOf(CallMethod(tensor_, SK_NAME(storage_offset))) + Reach(view.shape, view.strides);
    if (end * SizeOf(*dtype) > NumberOf(CallMethod(storage_, SK_NAME(nbytes)))) {
      return absl::InvalidArgumentError("the tensor's storage has been freed");
    }
    py::object source = tensor_;
    if (IsTrue(CallMethod(tensor_, SK_NAME(is_neg))) ||
        (IsComplex(*dtype) && IsTrue(CallMethod(tensor_, SK_NAME(is_conj))))) {
      if (access_ == Access::kWrite) {
        return absl::InvalidArgumentError("a conjugated or negated view cannot be loaded into");
      }
      source = tensor_.attr("detach")().attr("resolve_conj")().attr("resolve_neg")();
      view.strides = DimsIn(CallMethod(source, SK_NAME(stride)));
      view.copy = Hold(source);
    }
    const py::handle address =
        access_ == Access::kWrite ? SK_NAME(data_ptr) : torch.address_to_read;
    view.data = static_cast<std::byte*>(PyLong_AsVoidPtr(CallMethod(source, address).ptr()));
    if (view.data == nullptr) return absl::InvalidArgumentError("the tensor has no data");
    return view;
  }

  // Returns a number that rises with each write that torch sees, or nullopt for a tensor that was
  // made in inference mode, which has no version counter.
  std::optional<int64_t> Version() const {
    int64_t sum = 0;
    for (const py::handle tensor : {py::handle(tensor_), py::handle(owner_)}) {
      if (!tensor) continue;
      const py::object version = py::getattr(tensor, SK_NAME(_version), py::none());
      if (version.is_none() && tensor.is(tensor_)) return std::nullopt;
      if (!version.is_none()) sum += NumberOf(version);
    }
    return sum;
  }

  // Returns where the storage's memory is now. Freeing or resizing the storage changes the address,
  // and no version counter.
  int64_t StorageAddress() const { return NumberOf(CallMethod(storage_, SK_NAME(data_ptr))); }

  TensorTable& table_;
  py::object tensor_;
  py::object owner_;
  Access access_;
  // Keeps the described memory alive if the tensor is given other memory, as by `tensor.data = x`.
  py::object storage_;
  absl::StatusOr<View> view_;
  // The table's epoch when `view_` was made. Once the engine has opened the entry, `view_` stays.
  int described_in_ = -1;
  mutable bool opened_ = false;
  // For a deferred save: Version() and StorageAddress() when the watches began.
  std::optional<int64_t> first_version_;
  int64_t storage_address_ = 0;
  mutable bool watched_ = false;
  bool changed_ = false;
};

class TensorTable::EntryWatch final : public Watch {
 public:
  EntryWatch(TensorTable& table, const Entry& entry) : table_(table), entry_(entry) {}

  // A save asks its watches once, one after the other.
  bool Changed() const override {
    if (!std::exchange(table_.has_looked_for_changes_, true) && !table_.FindChanged().ok())
      return true;
    return entry_.changed_;
  }

 private:
  TensorTable& table_;
  const Entry& entry_;
};

std::unique_ptr<Watch> TensorTable::Entry::StartWatch() const {
  if (!std::exchange(table_.has_versions_, true)) table_.ReadVersions().IgnoreError();
  // The engine copies a tensor that has no watch before the save's call returns.
  watched_ = first_version_.has_value();
  return watched_ ? std::make_unique<EntryWatch>(table_, *this) : nullptr;
}

TensorTable::TensorTable() = default;
TensorTable::~TensorTable() = default;

const Array* TensorTable::Add(py::handle tensor, py::handle owner, Access access) {
  if (Torch::Get() == nullptr || !py::isinstance(tensor, Torch::Get()->tensor)) {
    Raise(absl::InvalidArgumentError("it is no tensor"));
  }
  if (owner.is_none() || owner.is(tensor)) owner = {};
  entries_.push_back(std::make_unique<Entry>(*this, py::reinterpret_borrow<py::object>(tensor),
                                             py::reinterpret_borrow<py::object>(owner), access));
  return unopened_.emplace_back(entries_.back().get());
}

absl::Status TensorTable::DescribeUnopened() {
  return InPython([&] {
    std::erase_if(unopened_, [](const Entry* entry) { return entry->opened_; });
    Streams streams;
    for (Entry* entry : unopened_) {
      entry->described_in_ = epoch_;
      try {
        entry->view_ = entry->Describe(streams);
      } catch (const py::error_already_set& error) {
        // The error belongs to this tensor's key, and matters only if the call uses the tensor.
        if (!error.matches(PyExc_Exception)) throw;
        entry->view_ = absl::InvalidArgumentError(Utf8(py::str(error.value())));
      }
    }
  });
}

absl::Status TensorTable::ReadVersions() {
  return InPython([&] {
    for (const std::unique_ptr<Entry>& entry : entries_) {
      if (!entry->opened_ || !entry->storage_) continue;
      entry->storage_address_ = entry->StorageAddress();
      entry->first_version_ = entry->Version();
    }
  });
}

absl::Status TensorTable::FindChanged() {
  return InPython([&] {
    for (const std::unique_ptr<Entry>& entry : entries_) {
      if (!entry->watched_) continue;
      entry->changed_ = entry->Version() != entry->first_version_ ||
                        entry->StorageAddress() != entry->storage_address_;
    }
  });
}

void TensorTable::RaiseVersions() {
  if (marked_.empty()) return;
  py::list tensors;
  for (const Entry* entry : std::exchange(marked_, {})) {
    tensors.append(entry->tensor_);
    if (entry->owner_) tensors.append(entry->owner_);
  }
  py::module_::import("torch.autograd.graph").attr("increment_version")(tensors);
}

bool IsOrdinaryTensor(py::handle object) {
  const Torch* torch = Torch::Get();
  const py::handle type = py::type::handle_of(object);
  return torch != nullptr && (type.is(torch->tensor) || type.is(torch->parameter)) &&
         torch->strided.is(object.attr(SK_NAME(layout))) &&
         !IsTrue(object.attr(SK_NAME(is_quantized)));
}

Dims ShapeOf(py::handle tensor) { return DimsIn(tensor.attr(SK_NAME(shape))); }

py::object TensorOf(const State& state) {
  const auto* sharded = state.As<DTensor>();
  const State::Tensor& array = sharded != nullptr ? sharded->array() : *state.As<State::Tensor>();
  return dynamic_cast<const PythonArray&>(*array).object();
}

}  // namespace shardkeep::python
