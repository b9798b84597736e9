#include "shardkeep/dcp/torch/new_tensors.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/accumulate.h>
#include <sys/mman.h>

#include <new>

#include "shardkeep/base/huge_pages.h"

namespace shardkeep {
namespace {

constexpr size_t kSlabSize = 4 << 20;
// The size of the largest tensor that may share a slab.
constexpr size_t kLargestShare = 256 << 10;
constexpr size_t kAlignment = 64;

// Maps a slab that is aligned to a huge page. The extra memory that is mapped for the alignment is
// never touched.
std::shared_ptr<std::byte> MapSlab() {
  constexpr size_t kMapped = kSlabSize + kHugePage - 1;
  void* mapping =
      ::mmap(nullptr, kMapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  ::madvise(mapping, kMapped, MADV_HUGEPAGE);
  return {AskForHugePages(mapping, kMapped),
          [mapping](std::byte* /*slab*/) { ::munmap(mapping, kMapped); }};
}

}  // namespace

at::Tensor NewTensors::Make(at::IntArrayRef shape, c10::ScalarType type) {
  const size_t size = c10::multiply_integers(shape) * c10::elementSize(type);
  const bool small = size > 0 && size <= kLargestShare;
  if (small) small_bytes_ += size;
  if (!small || small_bytes_ < kSlabSize) {
    at::Tensor tensor = at::empty(shape, type);
    AskForHugePages(tensor.mutable_data_ptr(), size);
    return tensor;
  }

  if (slab_ == nullptr || used_ + size > kSlabSize) {
    slab_ = MapSlab();
    used_ = 0;
  }
  using Share = std::shared_ptr<std::byte>;
  c10::DataPtr memory(
      slab_.get() + used_, new Share(slab_), [](void* share) { delete static_cast<Share*>(share); },
      c10::kCPU);
  used_ += (size + kAlignment - 1) / kAlignment * kAlignment;
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), size, std::move(memory), c10::GetCPUAllocator(),
                   /*resizable=*/true),
      c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

}  // namespace shardkeep
