#include "shardkeep/dcp/torch/tensor.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/RefcountedDeleter.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <optional>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/pipeline/region.h"
#include "shardkeep/dcp/torch/gpu.h"
#include "shardkeep/dcp/torch/new_tensors.h"

namespace shardkeep {
namespace {

using c10::ScalarType;

// Maps between torch's dtypes and the engine's. Types are matched by torch's own names for them, so
// the code still builds with a release that lacks some.
class TypeTable {
 public:
  static const TypeTable& Get() {
    static const TypeTable table;
    return table;
  }

  std::optional<DType> operator[](ScalarType type) const {
    return ours_[static_cast<size_t>(type)];
  }

  std::optional<ScalarType> operator[](DType dtype) const {
    const auto* found = std::ranges::find(ours_, dtype);
    if (found == ours_.end()) return std::nullopt;
    return static_cast<ScalarType>(found - ours_.begin());
  }

 private:
  TypeTable() {
    for (size_t i = 0; i < static_cast<size_t>(ScalarType::Undefined); ++i) {
      ours_[i] = DTypeNamed(c10::getDtypeNames(static_cast<ScalarType>(i)).first);
    }
  }

  std::array<std::optional<DType>, static_cast<size_t>(ScalarType::NumOptions)> ours_;
};

ScalarType ToScalarType(DType dtype) {
  if (const std::optional<ScalarType> type = TypeTable::Get()[dtype]) return *type;
  throw std::runtime_error("this release of LibTorch has no dtype " + ToString(dtype));
}

// Returns whether the tensor's storage covers all its elements. FSDP frees the storage of
// parameters and keeps their shapes.
bool HasItsMemory(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  int64_t last = tensor.storage_offset();
  for (int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  return tensor.has_storage() && tensor.storage().data() != nullptr &&
         std::cmp_less_equal((last + 1) * tensor.element_size(), tensor.storage().nbytes());
}

// Returns a second owner of a storage's heap memory, which resize_(0) would otherwise free under a
// reader. Returns an empty storage for pinned and GPU memory, whose allocators keep what is freed,
// and need their own deleters.
c10::Storage ShareHeapMemory(const c10::Storage& storage) {
  const c10::DeleterFnPtr deleter = storage.data_ptr().get_deleter();
  const bool on_heap =
      deleter == c10::GetCPUAllocator()->raw_deleter() || deleter == &c10::refcounted_deleter;
  return on_heap ? c10::newStorageImplFromRefcountedDataPtr(storage) : c10::Storage();
}

// Watches a tensor's version counter and storage. The watch holds those two itself, so that it
// never looks at a tensor that its owner is changing.
class TorchWatch final : public Watch {
 public:
  explicit TorchWatch(const at::Tensor& tensor)
      : storage_(tensor.storage()), counter_(tensor.unsafeGetTensorImpl()->version_counter()) {}

  bool Changed() const override {
    return counter_.current_version() != version_ || storage_.data() != data_;
  }

 private:
  c10::Storage storage_;
  c10::Storage memory_ = ShareHeapMemory(storage_);
  c10::VariableVersion counter_;
  uint32_t version_ = counter_.current_version();
  const void* data_ = storage_.data();
};

class TorchArray final : public Array {
 public:
  explicit TorchArray(at::Tensor tensor) : tensor_(std::move(tensor)) {}

  const at::Tensor& tensor() const { return tensor_; }

  absl::StatusOr<View> Open(Access access) const override {
    SK_RETURN_IF_ERROR(CheckSupported());
    View view{.dtype = DTypeOf(tensor_).value_or(DType::kUInt8),
              .identity = tensor_.unsafeGetTensorImpl()};
    if (!tensor_.is_cpu()) SK_RETURN_IF_ERROR(FindGpu(tensor_.device(), view));
    const at::Tensor* source = &tensor_;
    if (tensor_.is_conj() || tensor_.is_neg()) {
      if (access == Access::kWrite) {
        return absl::InvalidArgumentError("a conjugated or negated view cannot be loaded into");
      }
      const auto resolved =
          std::make_shared<at::Tensor>(tensor_.detach().resolve_conj().resolve_neg());
      source = resolved.get();
      view.copy = resolved;
    }
    view.shape.assign(source->sizes().begin(), source->sizes().end());
    view.strides.assign(source->strides().begin(), source->strides().end());
    // Asking for a mutable pointer copies a copy-on-write tensor, which a save must not do.
    view.data = static_cast<std::byte*>(access == Access::kWrite
                                            ? source->mutable_data_ptr()
                                            : const_cast<void*>(source->const_data_ptr()));
    return view;
  }

  void MarkChanged() const override {
    if (!tensor_.is_inference()) tensor_.unsafeGetTensorImpl()->bump_version();
  }

  std::unique_ptr<Watch> StartWatch() const override {
    if (!tensor_.unsafeGetTensorImpl()->version_counter().enabled()) return nullptr;
    return std::make_unique<TorchWatch>(tensor_);
  }

 private:
  absl::Status CheckSupported() const {
    if (!tensor_.defined()) return absl::InvalidArgumentError("the tensor is undefined");
    if (tensor_.is_meta())
      return absl::InvalidArgumentError("a tensor on the meta device has no data");
    if (tensor_.layout() != c10::kStrided || tensor_.is_nested() || tensor_.is_quantized()) {
      return absl::UnimplementedError("sparse, nested and quantized tensors are not supported");
    }
    if (!DTypeOf(tensor_)) {
      return absl::UnimplementedError(
          absl::StrCat("the dtype ", c10::toString(tensor_.scalar_type()), " is not supported"));
    }
    if (!HasItsMemory(tensor_))
      return absl::InvalidArgumentError("the tensor's storage has been freed");
    return absl::OkStatus();
  }

  at::Tensor tensor_;
};

at::Tensor TensorOf(const State::Tensor& array) {
  const auto* ours = dynamic_cast<const TorchArray*>(array.get());
  return ours == nullptr ? at::Tensor() : ours->tensor();
}

at::IntArrayRef Sizes(const Dims& shape) { return {shape.data(), shape.size()}; }

// Returns whether no number overflows, which a number does if its size is at least `limit`. Numbers
// of size `largest` or more are exempt, because masks use `largest` to mean infinity.
template <typename T>
bool AllFit(const at::Tensor& numbers, double limit, T largest) {
  const T* const data = numbers.const_data_ptr<T>();
  const auto first_too_large = static_cast<T>(limit);
  int too_large = 0;
  for (int64_t i = 0, count = numbers.numel(); i < count; ++i) {
    const T size = std::fabs(data[i]);
    too_large |= static_cast<int>(size >= first_too_large) & static_cast<int>(size < largest);
  }
  return too_large == 0;
}

class TorchBackend final : public Backend {
 public:
  State::Tensor Allocate(DType dtype, const Dims& shape) const override {
    return std::make_shared<TorchArray>(new_tensors_.Make(Sizes(shape), ToScalarType(dtype)));
  }

  bool Cast(const std::byte* from, DType from_type, std::byte* to, DType to_type,
            int64_t count) const override {
    const at::Tensor source =
        at::from_blob(const_cast<std::byte*>(from), {count}, ToScalarType(from_type));
    at::from_blob(to, {count}, ToScalarType(to_type)).copy_(source);
    const double limit = OverflowLimit(to_type);
    if (limit >= OverflowLimit(from_type)) return true;
    const at::Tensor reals = source.is_complex() ? at::view_as_real(source) : source;
    if (reals.scalar_type() == at::kDouble) return AllFit(reals, limit, DBL_MAX);
    const bool is_short = reals.scalar_type() == at::kBFloat16;
    return AllFit(reals.to(at::kFloat), limit, is_short ? kLargestBFloat16 : FLT_MAX);
  }

 private:
  mutable NewTensors new_tensors_;
};

}  // namespace

std::optional<DType> DTypeOf(const at::Tensor& tensor) {
  return TypeTable::Get()[tensor.scalar_type()];
}

State::State(const at::Tensor& tensor) : value_(Tensor(std::make_shared<TorchArray>(tensor))) {}

at::Tensor State::tensor() const {
  if (const auto* sharded = As<DTensor>()) return sharded->local();
  return As<Tensor>() == nullptr ? at::Tensor() : TensorOf(*As<Tensor>());
}

DTensor::DTensor(const at::Tensor& local, Sharding sharding)
    : DTensor(std::make_shared<TorchArray>(local), std::move(sharding)) {}

at::Tensor DTensor::local() const { return TensorOf(array_); }

absl::StatusOr<DTensor> DTensor::Zeros(DType dtype, Sharding sharding, int rank) {
  SK_ASSIGN_OR_RETURN(const Dims shape, sharding.LocalShape(rank));
  at::Tensor local;
  SK_RETURN_IF_ERROR(Guarded([&] {
    local = at::empty(Sizes(shape), ToScalarType(dtype));
    // LibTorch cannot fill tensors of every dtype.
    std::fill_n(static_cast<std::byte*>(local.mutable_data_ptr()), local.nbytes(), std::byte{0});
    return absl::OkStatus();
  }));
  return DTensor(local, std::move(sharding));
}

absl::StatusOr<DTensor> DTensor::Slice(const at::Tensor& whole, Sharding sharding, int rank) {
  absl::StatusOr<DTensor> result;
  SK_RETURN_IF_ERROR(Guarded([&]() -> absl::Status {
    const bool on_gpu = whole.defined() && whole.is_cuda();
    const at::Tensor on_host = on_gpu ? whole.detach().cpu() : whole;
    SK_ASSIGN_OR_RETURN(const View from, TorchArray(on_host).Open(Access::kRead));
    if (from.shape != sharding.shape()) {
      return absl::InvalidArgumentError(absl::StrCat("the tensor has the shape ",
                                                     ToString(from.shape), ", and the sharding ",
                                                     ToString(sharding.shape())));
    }
    SK_ASSIGN_OR_RETURN(result, Zeros(from.dtype, sharding, rank));
    SK_ASSIGN_OR_RETURN(const View to, result->array()->Open(Access::kWrite));
    SK_ASSIGN_OR_RETURN(const auto parts, sharding.Parts(rank, to.shape, to.strides));
    for (const auto& [box, start, strides] : parts) {
      CopyBox(box, {Box::Whole(from.shape), from.data, from.dtype, from.strides},
              {box, to.data + start * SizeOf(to.dtype), to.dtype, strides});
    }
    if (on_gpu) result = DTensor(result->local().to(whole.device()), std::move(sharding));
    return absl::OkStatus();
  }));
  return result;
}

std::unique_ptr<Backend> MakeBackend() { return std::make_unique<TorchBackend>(); }

}  // namespace shardkeep
