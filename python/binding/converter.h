// Python's states as the engine's, and back. All of this needs the GIL.
//
// Built-in values, tensors and DTensors are converted here. Anything else is put to the Python
// object `call`, which is a shardkeep._call.Call.
#pragma once

#include <deque>
#include <memory>
#include <string_view>
#include <vector>

#include "shardkeep/binding/bridge.h"
#include "shardkeep/binding/shardings.h"
#include "shardkeep/dcp/stateful.h"

namespace shardkeep::python {

// Where the parts of a State came from, so that what a load replaces can be put there.
struct Slot {
  enum class Kind : uint8_t { kKept, kBlank, kMap, kSequence, kPerRank };

  Kind kind = Kind::kKept;
  // In its parent.
  py::object key;
  size_t position = 0;
  // The Python object, and the dict that has its entries.
  py::object source;
  py::object entries;
  // How many entries it had. A load adds further ones at the end.
  size_t size = 0;
  // Those that are not kKept.
  std::vector<Slot> children;
};

// For one call. The States that it makes own it.
class Converter : public std::enable_shared_from_this<Converter> {
 public:
  // Lets go of the call and its objects, which a background save then does not keep alive.
  class Lease {
   public:
    explicit Lease(py::handle call);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    Converter* operator->() const { return converter_.get(); }
    Converter& operator*() const { return *converter_; }

   private:
    std::shared_ptr<Converter> converter_;
  };

  // To save. Errors name the key from `root` down. `name` is the dotted name of `root`.
  absl::StatusOr<State> Lower(py::handle root, const std::string& name = "");
  // To load into. Each plain value becomes a blank.
  absl::StatusOr<State> LowerTemplate(py::handle root, Slot& slot, const std::string& name = "");

  // Puts what a load has replaced into the objects of `slot`. Returns its source, or what takes the
  // place of that.
  absl::StatusOr<py::object> WriteBack(const Slot& slot, const State& loaded);
  // As new objects.
  absl::StatusOr<py::object> Lift(const State& state);

 private:
  friend class Lowering;

  struct KnownPlacing {
    py::object mesh;
    py::object placements;
    py::object shard_order;
    Placing placing;
  };

  // The memory of a bytes object or a memoryview, which a Bytes refers to.
  struct Loan {
    py::object owner;
    std::string_view bytes;
  };

  py::object call_;
  std::deque<KnownPlacing> placings_;
  std::vector<std::unique_ptr<Stateful>> objects_;
  // Dropping a tensor takes the GIL. They are dropped together, so that a background thread does
  // not queue for it once for each.
  std::vector<State::Tensor> arrays_;
  std::deque<Loan> loans_;
};

// What stands for a template's plain value until a load replaces it.
// An empty dict stays one, since DCP saves nothing of it.
inline State BlankFor(py::handle value) {
  if (PyDict_CheckExact(value.ptr()) && py::len(value) == 0) return Map();
  return PyList_CheckExact(value.ptr()) && py::len(value) == 0 ? State(List()) : State(Typed());
}

// A state that fails the save of every rank.
State Failing(absl::Status failure);

}  // namespace shardkeep::python
