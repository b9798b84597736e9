// Converts Python states to the engine's State ("lowering", in lowering.cc) and back ("lifting", in
// lifting.cc). calls.cc, checkpointer.cc and PythonObject use a Converter. All of this needs the
// GIL.
//
// Built-in values, tensors and DTensors are converted here. For anything else, the Converter asks
// the Python object `call`, which is a shardkeep._dispatch.Call.
#pragma once

#include <deque>
#include <memory>
#include <string_view>
#include <vector>

#include "shardkeep/binding/bridge.h"
#include "shardkeep/binding/shardings.h"
#include "shardkeep/binding/tensors.h"
#include "shardkeep/dcp/stateful.h"

namespace shardkeep::python {

// Records which Python object a node of a State came from, so that what a load replaces can be
// written back there. Slots form a tree that follows the State.
struct Slot {
  // kKept is a node that needs no writing back, such as a tensor that is filled in place. kBlank is
  // a plain value that the load replaces. The other kinds are containers.
  enum class Kind : uint8_t { kKept, kBlank, kMap, kSequence, kPerRank };

  Kind kind = Kind::kKept;
  // The node's key, if its parent is a map, and its position among the parent's items.
  py::object key;
  size_t position = 0;
  // `source` is the Python object. For kMap, `entries` is the mapping that has its entries, which
  // may be `source` itself.
  py::object source;
  py::object entries;
  // For kMap: how many entries the map had before the load. A load adds further ones at the end.
  size_t size = 0;
  // The slots of the children that are not kKept.
  std::vector<Slot> children;
};

// Converts the states of one call. The States that a Converter makes share its ownership, so it
// lives on while a background save holds their tensors.
class Converter : public std::enable_shared_from_this<Converter> {
 public:
  // Makes a Converter for the length of one call. The destructor drops the Converter's references
  // to the call and its stateful objects, so that a background save does not keep them alive.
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

  // Returns `root` as a State to save. An error names the key, counted from `root`. `name` is the
  // dotted name of `root` in the whole state.
  absl::StatusOr<State> Lower(py::handle root, const std::string& name = "");
  // Returns `root` as a State to load into, in which each plain value is a blank (see BlankFor).
  // Fills `slot` for WriteBack.
  absl::StatusOr<State> LowerTemplate(py::handle root, Slot& slot, const std::string& name = "");

  // Puts the values that a load has replaced in `loaded` into the Python objects of `slot`. Returns
  // `slot.source`, or the new object that takes its place if it cannot be changed in place.
  absl::StatusOr<py::object> WriteBack(const Slot& slot, const State& loaded);
  // Returns `state` as new Python objects.
  absl::StatusOr<py::object> Lift(const State& state);

 private:
  friend class Lowering;

  // A cached Placing, with the fields of the DTensor spec that it was made from.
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
  // The tensors of the call. Dropping a tensor takes the GIL, so they are dropped together, so that
  // a background thread does not queue for it once for each.
  TensorTable tensors_;
  std::deque<Loan> loans_;
};

// Returns a blank: the placeholder that stands for the plain value `value` until a load replaces
// it. An empty dict stays an empty map, since torch.distributed.checkpoint saves nothing of it.
inline State BlankFor(py::handle value) {
  if (PyDict_CheckExact(value.ptr()) && py::len(value) == 0) return Map();
  return PyList_CheckExact(value.ptr()) && py::len(value) == 0 ? State(List()) : State(Typed());
}

// Returns a state whose capture fails with `failure`. Saving it makes the save fail on every rank.
State Failing(absl::Status failure);

}  // namespace shardkeep::python
