// Internal: the interfaces through which the engine uses tensors without including LibTorch.
// dcp/torch/ and python/binding/ implement them. FlatState opens tensors, DeferredCopy watches
// them, and loads allocate and cast them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"
#include "shardkeep/planner/dtype.h"

namespace shardkeep {

class Device;

// The address and layout of a local tensor's elements, as Array::Open returns them.
struct View {
  std::byte* data = nullptr;
  DType dtype = DType::kUInt8;
  Dims shape;
  // The stride of each dimension, in elements.
  Dims strides;
  // Identifies the tensor: views from two handles of one tensor have the same value.
  const void* identity = nullptr;
  // Owns `data` if the elements had to be copied, as those of a conjugated view are. Null if `data`
  // is the tensor's own memory.
  std::shared_ptr<const void> copy;
  // The GPU that holds the elements, or null for host memory. On a GPU, the elements are ready once
  // the work that was on `stream` when the view was opened has finished.
  Device* device = nullptr;
  void* stream = nullptr;
};

// Whether a tensor is opened to be read, as by a save, or to be written, as by a load.
enum class Access : uint8_t { kRead, kWrite };

// Detects changes to a tensor during a deferred save, and keeps alive the memory that the tensor
// had when the watch began. May be used from any thread.
class Watch {
 public:
  virtual ~Watch() = default;

  // Returns whether the tensor's library has seen that memory written to, or freed, since the watch
  // began.
  virtual bool Changed() const = 0;
};

// A handle of a tensor that this rank holds.
class Array {
 public:
  virtual ~Array() = default;

  // Returns a view of the elements, or an error if the tensor cannot be saved (kRead) or loaded
  // into (kWrite).
  virtual absl::StatusOr<View> Open(Access access) const = 0;
  // Tells the tensor's library of a write, by raising the tensor's version counter. A load calls
  // MarkChanged before it changes the memory of a view.
  virtual void MarkChanged() const = 0;
  // Starts watching the tensor for changes. Returns null if changes cannot be detected, as for a
  // tensor without a version counter.
  virtual std::unique_ptr<Watch> StartWatch() const { return nullptr; }
};

// Converts elements from one floating dtype to another.
class Caster {
 public:
  virtual ~Caster() = default;

  // Converts `count` consecutive elements. Returns false if a finite element is too large for
  // `to_type`. Called from worker threads.
  virtual bool Cast(const std::byte* from, DType from_type, std::byte* to, DType to_type,
                    int64_t count) const = 0;
};

// What a load needs from the tensor library: casts, and new tensors.
class Backend : public Caster {
 public:
  // Returns a new tensor that is contiguous, uninitialised, and in host memory. Called from one
  // thread at a time.
  virtual std::shared_ptr<const Array> Allocate(DType dtype, const Dims& shape) const = 0;
};

// Returns a Backend for one load. dcp/torch/tensor.cc or python/binding/backend.cc defines it.
std::unique_ptr<Backend> MakeBackend();

}  // namespace shardkeep
