// Tensors as the engine sees them. Only dcp/torch knows that they are LibTorch's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"
#include "shardkeep/planner/dtype.h"

namespace shardkeep {

// A local tensor's elements in host memory.
struct View {
  std::byte* data = nullptr;
  DType dtype = DType::kUInt8;
  Dims shape;
  // In elements.
  Dims strides;
  // Equal for two handles of one tensor.
  const void* identity = nullptr;
  // Owns `data` if it is a temporary copy.
  std::shared_ptr<const void> copy;
};

enum class Access : uint8_t { kRead, kWrite };

// A handle of a local tensor.
class Array {
 public:
  virtual ~Array() = default;

  virtual absl::StatusOr<View> Open(Access access) const = 0;
  // Called before the memory of a view is changed.
  virtual void MarkChanged() const = 0;
};

// What a load needs from the tensor library.
class Backend {
 public:
  virtual ~Backend() = default;

  // Contiguous and uninitialised.
  virtual std::shared_ptr<const Array> Allocate(DType dtype, const Dims& shape) const = 0;
  // Converts `count` consecutive elements. Called from worker threads.
  virtual void Cast(const std::byte* from, DType from_type, std::byte* to, DType to_type,
                    int64_t count) const = 0;
};

}  // namespace shardkeep
