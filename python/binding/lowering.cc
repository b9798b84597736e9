// Lowering: converting Python objects to the engine's State. Implements Converter::Lower and
// Converter::LowerTemplate, which every call that takes a state uses.
#include <pybind11/stl.h>

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/binding/converter.h"
#include "shardkeep/binding/object.h"
#include "shardkeep/binding/tensors.h"
#include "shardkeep/dcp/state/value_codec.h"

namespace shardkeep::python {
namespace {

std::optional<int64_t> SmallInteger(py::handle object) {
  if (!PyLong_CheckExact(object.ptr())) return std::nullopt;
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  return overflow == 0 ? std::optional(number) : std::nullopt;
}

bool HasOrdinaryKeys(py::handle dict) {
  const auto is_key = [](const auto& item) {
    return PyUnicode_CheckExact(item.first.ptr()) || SmallInteger(item.first);
  };
  const auto entries = py::reinterpret_borrow<py::dict>(dict);
  return std::all_of(entries.begin(), entries.end(), is_key);
}

// Returns the State for None, a bool, a float, a str or an int. Returns nullopt for any other
// object, including bytes and subclasses of those types.
std::optional<State> ScalarOf(py::handle object) {
  PyObject* const raw = object.ptr();
  if (object.is_none()) return State();
  if (PyBool_Check(raw)) return raw == Py_True;
  if (PyFloat_CheckExact(raw)) return PyFloat_AS_DOUBLE(raw);
  if (PyUnicode_CheckExact(raw)) return Utf8(object);
  if (!PyLong_CheckExact(raw)) return std::nullopt;
  if (const std::optional<int64_t> number = SmallInteger(object)) return *number;
  // str() refuses an integer of more than a few thousand digits.
  return BigInt{py::str(py::module_::import("decimal").attr("Decimal")(object))};
}

// Compares the placements of two DTensors. Equality is not enough: in torch 2.5, a strided shard
// equals the plain shard of its dimension.
bool AreSamePlacements(const py::tuple& first, const py::tuple& second) {
  const auto have_one_type = [](py::handle a, py::handle b) {
    return Py_TYPE(a.ptr()) == Py_TYPE(b.ptr());
  };
  return first.equal(second) &&
         std::equal(first.begin(), first.end(), second.begin(), have_one_type);
}

}  // namespace

class Lowering {
 public:
  Lowering(Converter& converter, const std::string& name)
      : converter_(converter),
        owner_(converter.shared_from_this()),
        call_(converter.call_),
        name_(name),
        dtensor_type_(call_.attr("dtensor_type")()) {}

  // Converts `root`. `slot` is null for a save, and is filled in for a load.
  absl::StatusOr<State> Run(py::handle root, Slot* slot) {
    access_ = slot == nullptr ? Access::kRead : Access::kWrite;
    State state;
    const absl::Status status = InPython([&] { state = Visit(root, slot); });
    if (status.ok()) return state;
    return path_.empty() ? status : Within(Quoted(path_), status);
  }

 private:
  State Visit(py::handle object, Slot* slot) {
    if (++depth_ > 2 * kMaxDepth) {
      path_.resize(std::min<size_t>(path_.size(), 4), 0);
      Raise(
          absl::InvalidArgumentError(absl::StrCat("it is nested more than ", kMaxDepth, " deep")));
    }
    std::optional<State> state = Structure(object, slot);
    if (slot != nullptr) {
      if (!state) *slot = {.kind = Slot::Kind::kBlank};
      if (slot->kind != Slot::Kind::kKept || depth_ == 1) {
        slot->source = py::reinterpret_borrow<py::object>(object);
      }
    }
    if (!state) state = slot != nullptr ? BlankFor(object) : Encode(object);
    --depth_;
    return *std::move(state);
  }

  // Returns the State for `object`, or nullopt if `object` is a plain value that a load replaces,
  // or that a save must pass to Encode.
  std::optional<State> Structure(py::handle object, Slot* slot) {
    if (!plain_only_ && IsOrdinaryTensor(object)) return Keep(object, {});
    if (!plain_only_ && !dtensor_type_.is_none() &&
        PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(dtensor_type_.ptr()))) {
      if (std::optional<State> sharded = VisitDTensor(object)) return sharded;
    }
    if (PyBytes_CheckExact(object.ptr())) {
      if (slot != nullptr) return std::nullopt;
      return BytesIn(object, PyBytes_AS_STRING(object.ptr()), PyBytes_GET_SIZE(object.ptr()));
    }
    if (std::optional<State> scalar = ScalarOf(object)) {
      if (slot != nullptr) return std::nullopt;
      return scalar;
    }
    if (PyList_CheckExact(object.ptr())) return VisitSequence<List>(object, slot);
    if (PyTuple_CheckExact(object.ptr())) return VisitSequence<Tuple>(object, slot);
    if (PyDict_CheckExact(object.ptr())) {
      if (slot != nullptr && depth_ > 1 && py::len(object) == 0) return std::nullopt;
      if (std::optional<State> map = VisitMap(object, slot)) return map;
    }
    if (plain_only_) return std::nullopt;
    const py::object live = call_.attr("live")(object, Text(Name()), slot != nullptr);
    if (live.is_none()) return std::nullopt;
    return VisitLive(object, live, slot);
  }

  // Converts an object that is not built in. `live` is what Call.live has said to make of it.
  std::optional<State> VisitLive(py::handle object, const py::tuple& live, Slot* slot) {
    const auto kind = live[0].cast<std::string>();
    if (kind == "per_rank") return VisitPerRank(object, slot);
    if (kind == "object") {
      auto& adapter = converter_.objects_.emplace_back(MakeObject(converter_, live[1], Name()));
      return State::Object(owner_, adapter.get());
    }
    if (kind == "tensor") {
      State::Tensor array = Keep(live[1], live[2]);
      if (live[3].is_none()) return array;
      return DTensor(std::move(array), live[3].cast<Sharding>());
    }
    if (kind == "parts") {
      std::optional<DTensor> joined;
      for (const py::handle item : live[1]) {
        const auto part = item.cast<py::tuple>();
        DTensor tensor(Keep(part[1], part[2]), part[3].cast<Sharding>());
        if (joined) {
          joined->Add(std::move(tensor));
        } else {
          joined = std::move(tensor);
        }
      }
      return joined;
    }
    // A mapping of plain values is one value, which keeps its type.
    const size_t earlier_loans = converter_.loans_.size();
    std::optional<State> map = VisitMap(live[1], slot);
    if (map && depth_ > 1 && map->is_plain()) {
      converter_.loans_.resize(earlier_loans);
      return std::nullopt;
    }
    return map;
  }

  State Encode(py::handle object) {
    const py::tuple encoded = call_.attr("values").attr("encode")(object);
    const bool outer = std::exchange(plain_only_, true);
    Typed typed{encoded[0].cast<std::string>()};
    for (const py::handle part : encoded[1]) typed.parts.push_back(VisitPart(part));
    plain_only_ = outer;
    return typed;
  }

  // A part that is a memoryview is contiguous, and stands for bytes.
  State VisitPart(py::handle part) {
    if (!PyMemoryView_Check(part.ptr())) return Visit(part, nullptr);
    const Py_buffer* const buffer = PyMemoryView_GET_BUFFER(part.ptr());
    return BytesIn(part, static_cast<const char*>(buffer->buf), buffer->len);
  }

  // Returns Bytes for memory that `holder` owns. Large contents are lent instead of copied.
  State BytesIn(py::handle holder, const char* start, Py_ssize_t length) {
    const std::string_view contents(start, static_cast<size_t>(length));
    if (contents.size() < kLargeBytes) return Bytes{std::string(contents)};
    Converter::Loan& loan = converter_.loans_.emplace_back();
    loan.owner = py::reinterpret_borrow<py::object>(holder);
    loan.bytes = contents;
    return Bytes{std::string(), std::shared_ptr<const std::string_view>(owner_, &loan.bytes)};
  }

  State VisitChild(Key key, py::handle python_key, size_t position, py::handle child,
                   Slot* parent) {
    path_.push_back(std::move(key));
    Slot slot;
    State state = Visit(child, parent == nullptr ? nullptr : &slot);
    if (slot.kind != Slot::Kind::kKept) {
      slot.key = py::reinterpret_borrow<py::object>(python_key);
      slot.position = position;
      parent->children.push_back(std::move(slot));
    }
    path_.pop_back();
    return state;
  }

  std::optional<State> VisitMap(py::handle mapping, Slot* slot) {
    // Work on a copy of the entries, since converting them runs Python code that may change the
    // original.
    const py::dict entries = PyDict_CheckExact(mapping.ptr())
                                 ? mapping.attr("copy")()
                                 : py::type::handle_of(py::dict())(mapping);
    if (!HasOrdinaryKeys(entries)) return std::nullopt;
    if (slot != nullptr) {
      *slot = {.kind = Slot::Kind::kMap,
               .entries = py::reinterpret_borrow<py::object>(mapping),
               .size = entries.size()};
    }
    Map map;
    for (const auto& [name, child] : entries) {
      const std::optional<int64_t> number = SmallInteger(name);
      const Key key = number ? Key(*number) : Key(Utf8(name));
      State state = VisitChild(key, name, map.size(), child, slot);
      map[key] = std::move(state);
    }
    return map;
  }

  template <typename T>
  std::optional<State> VisitSequence(py::handle object, Slot* slot) {
    if (slot != nullptr) slot->kind = Slot::Kind::kSequence;
    T sequence;
    for (const py::handle child : object) {
      const size_t position = sequence.items.size();
      sequence.items.push_back(VisitChild(position, {}, position, child, slot));
    }
    State state = std::move(sequence);
    if (slot != nullptr && state.is_plain()) return std::nullopt;
    return state;
  }

  State VisitPerRank(py::handle object, Slot* slot) {
    const py::tuple parts = call_.attr("open_per_rank")(object);
    Slot inner;
    PerRank own(Visit(parts[0], slot == nullptr ? nullptr : &inner),
                parts[1].cast<std::optional<int64_t>>(),
                static_cast<OnResize>(parts[2].cast<int>()));
    if (slot != nullptr) {
      slot->kind = Slot::Kind::kPerRank;
      if (inner.kind != Slot::Kind::kKept) slot->children.push_back(std::move(inner));
    } else if (!parts[3].is_none()) {
      State all = Visit(parts[3], nullptr);
      if (Map* values = all.As<Map>()) own.all() = std::move(*values);
    }
    return own;
  }

  // Converts a DTensor. Returns nullopt if its local tensor is a subclass that is made of several
  // tensors.
  std::optional<State> VisitDTensor(py::handle tensor) {
    py::object local = py::getattr(tensor, local_name_);
    if (!IsOrdinaryTensor(local)) local = call_.attr("unwrap")(local);
    if (local.is_none()) return std::nullopt;
    const Placing& placing = PlacingOf(py::getattr(tensor, spec_name_));
    return DTensor(Keep(local, tensor), Check(placing.For(ShapeOf(tensor), ShapeOf(local))));
  }

  // Returns the Placing for a DTensor's spec. Placings are cached, because thousands of tensors
  // share a few of them.
  const Placing& PlacingOf(const py::object& spec) {
    py::object mesh = py::getattr(spec, mesh_name_);
    py::object placements = py::getattr(spec, placements_name_);
    py::object order = py::getattr(spec, order_name_, py::none());
    for (const Converter::KnownPlacing& known : converter_.placings_) {
      if (known.mesh.is(mesh) && AreSamePlacements(known.placements, placements) &&
          known.shard_order.equal(order)) {
        return known.placing;
      }
    }
    auto placing = call_.attr("placing")(spec).cast<Placing>();
    converter_.placings_.push_front(
        {std::move(mesh), std::move(placements), std::move(order), std::move(placing)});
    return converter_.placings_.front().placing;
  }

  // Hands `tensor` to the Converter, and returns an Array for it that keeps the Converter alive.
  State::Tensor Keep(py::handle tensor, py::handle owner) {
    return {owner_, converter_.tensors_.Add(tensor, owner, access_)};
  }

  std::string Name() const {
    return name_.empty() || path_.empty() ? name_ + Dotted(path_) : name_ + "." + Dotted(path_);
  }

  Converter& converter_;
  const std::shared_ptr<Converter> owner_;
  const py::object call_;
  const std::string& name_;
  const py::object dtensor_type_;
  const py::str local_name_{"_local_tensor"};
  const py::str spec_name_{"_spec"};
  const py::str mesh_name_{"mesh"};
  const py::str placements_name_{"placements"};
  const py::str order_name_{"shard_order"};
  // The path of the object that is being converted. After an error, the key to name.
  Path path_;
  size_t depth_ = 0;
  Access access_ = Access::kRead;
  // True while the parts of a Typed are being converted, which may only be plain values.
  bool plain_only_ = false;
};

Converter::Lease::Lease(py::handle call)
    : converter_(SharedWithGil(std::make_unique<Converter>())) {
  converter_->call_ = py::reinterpret_borrow<py::object>(call);
}

Converter::Lease::~Lease() {
  // A load that has failed has changed its tensors, and has written nothing back.
  InPython([&] { TensorTable::RaiseVersions(); }).IgnoreError();
  converter_->call_ = {};
  converter_->placings_.clear();
  converter_->objects_.clear();
}

absl::StatusOr<State> Converter::Lower(py::handle root, const std::string& name) {
  return Lowering(*this, name).Run(root, nullptr);
}

absl::StatusOr<State> Converter::LowerTemplate(py::handle root, Slot& slot,
                                               const std::string& name) {
  slot = {};
  return Lowering(*this, name).Run(root, &slot);
}

State Failing(absl::Status failure) {
  class Failure final : public Stateful {
   public:
    explicit Failure(absl::Status status) : status_(std::move(status)) {}
    absl::StatusOr<State> Capture() override { return status_; }
    absl::Status Restore(State /*loaded*/) override { return status_; }

   private:
    absl::Status status_;
  };
  return std::make_shared<Failure>(std::move(failure));
}

}  // namespace shardkeep::python
