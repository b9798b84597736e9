// Python's tensors as the engine's Arrays, for lowering.cc and lifting.cc.
//
// The extension does not link LibTorch, so that one build serves every version of torch. It learns
// a tensor's address, dtype, shape, strides, device and stream from torch_handles.h and from
// Python.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "shardkeep/binding/bridge.h"
#include "shardkeep/dcp/state.h"

namespace shardkeep::python {

// An Array that stands for a Python object.
class PythonArray : public Array {
 public:
  // Needs the GIL.
  virtual py::object object() const = 0;
};

// The caller's tensors in one call. The engine uses Arrays without the GIL, and a thread may have
// to wait 5 ms each time that it takes the GIL. So the first Array that needs something from Python
// takes the GIL and fetches that for many.
class TensorTable {
 public:
  TensorTable();
  TensorTable(const TensorTable&) = delete;
  TensorTable& operator=(const TensorTable&) = delete;
  // Needs the GIL, as do the functions below.
  ~TensorTable();

  // Returns the Array for `tensor`, which lives as long as the table. `access` is what the Array
  // will be opened for. `owner` is null, None, or a tensor through which training changes `tensor`,
  // as a DTensor changes its local tensor. The owner's version counter is then watched and raised
  // along with the tensor's.
  const Array* Add(py::handle tensor, py::handle owner, Access access);
  // Raises the version counters of the tensors, of any table, that a load has marked as changed.
  static void RaiseVersions();

 private:
  class Entry;
  class Baseline;
  class BaselineWatch;

  // These three take the GIL themselves.
  absl::Status DescribeFrom(size_t first);
  absl::Status TakeBaselines();
  absl::Status FindChanged();

  std::deque<std::unique_ptr<Entry>> entries_;
  // For a deferred save: by position, the baseline of each entry that has been opened.
  std::vector<std::unique_ptr<Baseline>> baselines_;
  bool has_looked_for_changes_ = false;
};

// Returns whether `object` is a Tensor or a Parameter, of no other subclass, that is strided and
// not quantized.
bool IsOrdinaryTensor(py::handle object);

Dims ShapeOf(py::handle tensor);

// Returns the Python object for `state`, which is a tensor or a DTensor.
py::object TensorOf(const State& state);

}  // namespace shardkeep::python
