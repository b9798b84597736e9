#include "shardkeep/binding/tensors.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "shardkeep/base/status.h"
#include "shardkeep/binding/torch_handles.h"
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

  // Returns the dtype of the tensor `of`, whose number in torch is `number`, or nullopt if it
  // cannot be saved.
  std::optional<DType> DTypeOf(py::handle of, int32_t number) {
    if (const auto known = dtypes.find(number); known != dtypes.end()) return known->second;
    const std::string name = py::str(of.attr("dtype"));
    return dtypes[number] = DTypeNamed(std::string(absl::StripPrefix(name, "torch.")));
  }

  py::object module;
  py::object tensor = module.attr("Tensor");
  py::object parameter = module.attr("nn").attr("Parameter");
  py::object strided = module.attr("strided");
  std::map<int32_t, std::optional<DType>> dtypes;
};

// Where a tensor's memory is: a GPU with the caller's current stream there, or nulls for the host.
struct Place {
  Device* device = nullptr;
  void* stream = nullptr;
};
// The places that are known, by torch's numbers for the type and the index of a device.
using Places = std::map<std::pair<int32_t, int32_t>, Place>;

absl::StatusOr<Place> PlaceOf(py::handle tensor) {
  const py::object device = tensor.attr("device");
  const std::string type = py::str(device.attr("type"));
  if (type == "cpu") return Place();
  if (type == "meta") return absl::InvalidArgumentError("a tensor on the meta device has no data");
  const auto refuse = [&](const char* reason) {
    return absl::UnimplementedError(
        absl::StrCat("the tensor is on ", Utf8(py::str(device)), ", and ", reason));
  };
  if (type != "cuda") return refuse("only CPU and CUDA tensors are supported");
  // torch calls AMD's GPUs "cuda" too.
  if (!Torch::Get()->module.attr("version").attr("hip").is_none())
    return refuse("ROCm is not supported");
#ifdef SHARDKEEP_WITH_CUDA
  SK_ASSIGN_OR_RETURN(Device* const gpu, CudaDevice(device.attr("index").cast<int>()));
  const py::object stream = Torch::Get()->module.attr("cuda").attr("current_stream")(device);
  return Place{gpu, PyLong_AsVoidPtr(py::object(stream.attr("cuda_stream")).ptr())};
#else
  return refuse("Shardkeep was built without the headers of CUDA or NCCL");
#endif
}

// The tensors that loads have marked as changed, and whose version counters are yet to be raised. A
// table's tensors leave the list before the table is destroyed.
struct Marked {
  static Marked& Get() {
    static Marked& marked = *new Marked;
    return marked;
  }

  std::mutex mutex;
  std::vector<py::handle> tensors;
};

}  // namespace

class TensorTable::Entry final : public PythonArray {
 public:
  Entry(TensorTable& table, py::object tensor, py::object owner, Access access)
      : table_(table),
        position_(table.entries_.size()),
        tensor_(std::move(tensor)),
        owner_(std::move(owner)),
        access_(access) {}

  py::object object() const override { return tensor_; }

  absl::StatusOr<View> Open(Access access) const override {
    if (access == Access::kWrite && access_ != access) {
      return absl::InternalError("a tensor that was given to be read cannot be loaded into");
    }
    // Python code may give a tensor other memory, so a view is good only until such code runs.
    if (described_at_ != PythonVisits()) SK_RETURN_IF_ERROR(table_.DescribeFrom(position_));
    opened_ = true;
    return view_;
  }

  void MarkChanged() const override {
    Marked& marked = Marked::Get();
    const std::scoped_lock lock(marked.mutex);
    marked.tensors.push_back(tensor_);
    if (owner_) marked.tensors.push_back(owner_);
  }

  std::unique_ptr<Watch> StartWatch() const override;

 private:
  friend class TensorTable;

  // `handles` has this entry's tensor at position `i`.
  absl::StatusOr<View> Describe(const TorchHandles& handles, size_t i, Places& places) const {
    std::optional<TensorFacts> facts = handles.FactsOf(i);
    if (!facts)
      return absl::UnimplementedError("sparse, nested and quantized tensors are not supported");
    const std::optional<DType> dtype = Torch::Get()->DTypeOf(tensor_, facts->dtype);
    if (!dtype) {
      return absl::UnimplementedError("the dtype " + Utf8(py::str(tensor_.attr("dtype"))) +
                                      " is not supported");
    }
    const std::pair device(facts->device_type, facts->device_index);
    if (!places.contains(device)) {
      SK_ASSIGN_OR_RETURN(places[device], PlaceOf(tensor_));
    }
    View view{.dtype = *dtype,
              .shape = std::move(facts->shape),
              .strides = std::move(facts->strides),
              .identity = tensor_.ptr(),
              .device = places[device].device,
              .stream = places[device].stream};
    if (std::ranges::count(view.shape, 0) > 0) return view;
    // FSDP frees the storage of parameters and keeps their shapes.
    if ((facts->offset + Reach(view.shape, view.strides)) * SizeOf(*dtype) > facts->storage_size) {
      return absl::InvalidArgumentError("the tensor's storage has been freed");
    }
    view.data = handles.AddressOf(i, access_);
    if (view.data == nullptr) return absl::InvalidArgumentError("the tensor has no data");
    if (IsTrue(CallMethod(tensor_, SK_NAME(is_neg))) ||
        (IsComplex(*dtype) && IsTrue(CallMethod(tensor_, SK_NAME(is_conj))))) {
      if (access_ == Access::kWrite) {
        return absl::InvalidArgumentError("a conjugated or negated view cannot be loaded into");
      }
      const py::object copy = tensor_.attr("detach")().attr("resolve_conj")().attr("resolve_neg")();
      view.data = static_cast<std::byte*>(PyLong_AsVoidPtr(copy.attr("data_ptr")().ptr()));
      view.strides = DimsIn(copy.attr("stride")());
      view.copy = Hold(copy);
    }
    return view;
  }

  TensorTable& table_;
  size_t position_;
  py::object tensor_;
  py::object owner_;
  Access access_;
  absl::StatusOr<View> view_;
  // PythonVisits() when `view_` was made.
  uint64_t described_at_ = 0;
  mutable bool opened_ = false;
};

// What a deferred save knows of one tensor, to tell later whether the tensor has changed. Its
// functions need the GIL, except for is_usable.
class TensorTable::Baseline {
 public:
  Baseline(py::handle tensor, py::handle owner, bool on_host)
      : tensor_(tensor), owner_(owner), storage_(CallMethod(tensor, SK_NAME(untyped_storage))) {
    if (!on_host) address_ = Address();
  }

  // Returns false for a tensor that was made in inference mode, which has no version counter.
  bool is_usable() const { return version_.has_value(); }

  // For a tensor in host memory. Shares the memory with a copy-on-write clone, if torch can. If the
  // tensor's storage is then freed or moved, as by `resize_(0)`, the memory stays with the clone,
  // and the save can go on reading it. A storage that is not resizable stays where it is, and the
  // allocator of pinned memory keeps what is freed. A GPU's tensor gets no clone, because a write
  // would then move it away from under a CUDA graph.
  void KeepMemory() {
    try {
      if (IsTrue(CallMethod(storage_, SK_NAME(resizable)))) {
        const bool tracked = IsTrue(tensor_.attr(SK_NAME(requires_grad)));
        const py::object detached = tracked ? CallMethod(tensor_, SK_NAME(detach)) : py::object();
        clone_ = CallMethod(tracked ? py::handle(detached) : tensor_, SK_NAME(_lazy_clone));
        return;
      }
    } catch (const py::error_already_set& error) {
      // torch refuses to clone the memory of an allocator that is not the plain one.
      if (!error.matches(PyExc_RuntimeError)) throw;
    }
    address_ = Address();
  }

  // Sets `changed`, and lets go of the clone, so that the next write to the tensor copies nothing.
  void Compare() {
    changed = Version() != version_ || (!clone_ && Address() != address_);
    clone_ = {};
  }

  bool watched = false;
  bool changed = false;

 private:
  // Returns a number that rises with each write that torch sees.
  std::optional<int64_t> Version() const {
    int64_t sum = 0;
    for (const py::handle tensor : {tensor_, owner_}) {
      if (!tensor) continue;
      const py::object version = py::getattr(tensor, SK_NAME(_version), py::none());
      if (version.is_none() && tensor.is(tensor_)) return std::nullopt;
      if (!version.is_none()) sum += NumberOf(version);
    }
    return sum;
  }

  // Returns where the storage's memory is now. Freeing or resizing the storage changes the address,
  // and no version counter. Asking a copy-on-write storage for its address would move the storage.
  int64_t Address() const { return NumberOf(CallMethod(storage_, SK_NAME(data_ptr))); }

  py::handle tensor_;
  py::handle owner_;
  // Keeps the memory alive if the tensor is given other memory, as by `tensor.data = x`.
  py::object storage_;
  py::object clone_;
  std::optional<int64_t> version_ = Version();
  int64_t address_ = 0;
};

class TensorTable::BaselineWatch final : public Watch {
 public:
  BaselineWatch(TensorTable& table, const Baseline& baseline)
      : table_(table), baseline_(baseline) {}

  // A save asks its watches once, one after the other.
  bool Changed() const override {
    if (!std::exchange(table_.has_looked_for_changes_, true) && !table_.FindChanged().ok())
      return true;
    return baseline_.changed;
  }

 private:
  TensorTable& table_;
  const Baseline& baseline_;
};

// The engine copies a tensor that has no watch before the save's call returns.
std::unique_ptr<Watch> TensorTable::Entry::StartWatch() const {
  if (table_.baselines_.empty()) table_.TakeBaselines().IgnoreError();
  Baseline* baseline =
      position_ < table_.baselines_.size() ? table_.baselines_[position_].get() : nullptr;
  if (baseline == nullptr || !baseline->is_usable()) return nullptr;
  if (view_->device == nullptr && !InPython([&] { baseline->KeepMemory(); }).ok()) return nullptr;
  baseline->watched = true;
  return std::make_unique<BaselineWatch>(table_, *baseline);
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
  return entries_.back().get();
}

// The engine opens tensors in about the order in which they were added, so the entries after
// `first` will be wanted next. Describing all of them would take quadratic time in a state with
// many stateful objects.
absl::Status TensorTable::DescribeFrom(size_t first) {
  constexpr size_t kMostAtOnce = 512;
  return InPython([&] {
    const uint64_t now = PythonVisits();
    const size_t count = std::min(kMostAtOnce, entries_.size() - first);
    py::list tensors;
    for (size_t i = 0; i < count; ++i) tensors.append(entries_[first + i]->tensor_);
    const TorchHandles handles(tensors);
    Places places;
    for (size_t i = 0; i < count; ++i) {
      Entry& entry = *entries_[first + i];
      entry.view_ = entry.Describe(handles, i, places);
      entry.described_at_ = now;
    }
  });
}

absl::Status TensorTable::TakeBaselines() {
  baselines_.resize(entries_.size());
  return InPython([&] {
    for (const std::unique_ptr<Entry>& entry : entries_) {
      if (!entry->opened_ || !entry->view_.ok()) continue;
      baselines_[entry->position_] = std::make_unique<Baseline>(entry->tensor_, entry->owner_,
                                                                entry->view_->device == nullptr);
    }
  });
}

absl::Status TensorTable::FindChanged() {
  return InPython([&] {
    // A load on other ranks of this process may be writing into the watched tensors.
    RaiseVersions();
    for (const std::unique_ptr<Baseline>& baseline : baselines_) {
      if (baseline != nullptr && baseline->watched) baseline->Compare();
    }
  });
}

void TensorTable::RaiseVersions() {
  Marked& marked = Marked::Get();
  std::unique_lock lock(marked.mutex);
  const std::vector<py::handle> taken = std::exchange(marked.tensors, {});
  lock.unlock();
  if (taken.empty()) return;
  py::list tensors;
  for (const py::handle tensor : taken) tensors.append(tensor);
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
