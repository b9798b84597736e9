// Internal: tensors as the engine sees them. Only dcp/torch knows that they are LibTorch's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"
#include "shardkeep/planner/dtype.h"

namespace shardkeep {

class Device;

// A local tensor's elements.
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
  // Null for host memory. Otherwise the elements are ready after the work that is now on `stream`.
  Device* device = nullptr;
  void* stream = nullptr;
};

enum class Access : uint8_t { kRead, kWrite };

// Keeps a tensor's present memory alive. May be used from any thread.
class Watch {
 public:
  virtual ~Watch() = default;

  // Whether the tensor's library has seen that memory written to, or freed, since.
  virtual bool Changed() const = 0;
};

// A handle of a local tensor.
class Array {
 public:
  virtual ~Array() = default;

  virtual absl::StatusOr<View> Open(Access access) const = 0;
  // Called before the memory of a view is changed.
  virtual void MarkChanged() const = 0;
  // Null if there is no telling.
  virtual std::unique_ptr<Watch> StartWatch() const { return nullptr; }
};

class Caster {
 public:
  virtual ~Caster() = default;

  // Converts `count` consecutive elements. Returns false if a finite one is too large for
  // `to_type`. Called from worker threads.
  virtual bool Cast(const std::byte* from, DType from_type, std::byte* to, DType to_type,
                    int64_t count) const = 0;
};

// What a load needs from the tensor library.
class Backend : public Caster {
 public:
  // Contiguous, uninitialised, and in host memory. Called from one thread at a time.
  virtual std::shared_ptr<const Array> Allocate(DType dtype, const Dims& shape) const = 0;
};

// Each load makes a Backend of its own. dcp/torch defines this function.
std::unique_ptr<Backend> MakeBackend();

}  // namespace shardkeep
