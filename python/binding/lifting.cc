// Lifting: converting the engine's State to Python objects. Implements Converter::Lift and
// Converter::WriteBack, which reads, gathers and loads call.
#include <pybind11/stl.h>

#include "shardkeep/base/status.h"
#include "shardkeep/binding/converter.h"
#include "shardkeep/binding/tensors.h"

namespace shardkeep::python {
namespace {

// Returns a copy of `bytes` as a T, which is py::bytes or py::bytearray.
template <typename T>
py::object BytesAs(const Bytes& bytes) {
  const std::string_view contents = bytes.view();
  return T(contents.data(), contents.size());
}

class Lifting {
 public:
  explicit Lifting(py::object call) : call_(std::move(call)) {}

  absl::StatusOr<py::object> Run(absl::FunctionRef<py::object()> body) const {
    py::object result;
    const absl::Status status = InPython([&] { result = body(); });
    if (status.ok()) return result;
    return path_.empty() ? status : Within(Quoted(path_), status);
  }

  py::object Lift(const State& state) {
    if (const auto* flag = state.As<bool>()) return py::bool_(*flag);
    if (const auto* integer = state.As<int64_t>()) return py::int_(*integer);
    if (const auto* real = state.As<double>()) return py::float_(*real);
    if (const auto* text = state.As<std::string>()) return Text(*text);
    if (const auto* bytes = state.As<Bytes>()) return BytesAs<py::bytes>(*bytes);
    if (const auto* big = state.As<BigInt>()) {
      return py::int_(py::module_::import("decimal").attr("Decimal")(big->digits));
    }
    if (const auto* list = state.As<List>()) return LiftAll(list->items);
    if (const auto* tuple = state.As<Tuple>()) return py::tuple(LiftAll(tuple->items));
    if (const auto* map = state.As<Map>()) {
      const py::object entries = LiftMap(*map);
      return map->Find(kClassKey) == nullptr ? entries : call_.attr("compose")(entries);
    }
    if (const auto* typed = state.As<Typed>()) {
      return call_.attr("values").attr("decode")(Text(typed->type), LiftParts(*typed));
    }
    if (const auto* own = state.As<PerRank>()) {
      return call_.attr("new_per_rank")(Lift(own->value()), own->key(), AllOf(*own));
    }
    return state.As<None>() != nullptr ? py::none() : TensorOf(state);
  }

  py::object WriteBack(const Slot& slot, const State& loaded) {
    switch (slot.kind) {
      case Slot::Kind::kKept:
        break;
      case Slot::Kind::kBlank:
        if (loaded == BlankFor(slot.source)) break;
        if (slot.source.is_none() || PyFloat_CheckExact(slot.source.ptr())) return Lift(loaded);
        return call_.attr("refill")(slot.source, Lift(loaded));
      case Slot::Kind::kMap:
        // A root without entries is replaced by whatever was saved.
        if (loaded.As<Map>() == nullptr) return Lift(loaded);
        WriteMap(slot, *loaded.As<Map>());
        if (slot.entries.is(slot.source)) break;
        return call_.attr("refill")(slot.source, slot.entries);
      case Slot::Kind::kSequence:
        return WriteSequence(slot, *loaded.items());
      case Slot::Kind::kPerRank:
        WritePerRank(slot, *loaded.As<PerRank>());
    }
    return slot.source;
  }

 private:
  py::object At(const Key& key, absl::FunctionRef<py::object()> body) {
    path_.push_back(key);
    py::object result = body();
    path_.pop_back();
    return result;
  }

  py::list LiftAll(const std::vector<State>& items) {
    py::list list;
    for (const State& item : items) list.append(Lift(item));
    return list;
  }

  // Returns the parts of a Typed. NumPy arrays and bytearrays are writable, so they get their data
  // as a bytearray, which they can take over. They would have to copy bytes.
  py::list LiftParts(const Typed& typed) {
    const bool writable = typed.type == "numpy.ndarray" || typed.type == "bytearray";
    py::list list;
    for (const State& part : typed.parts) {
      const auto* bytes = part.As<Bytes>();
      list.append(writable && bytes != nullptr ? BytesAs<py::bytearray>(*bytes) : Lift(part));
    }
    return list;
  }

  void Add(const py::object& mapping, const Map::Item& item) {
    mapping[KeyOf(item.key)] = At(item.key, [&] { return Lift(item.value); });
  }

  py::object LiftMap(const Map& map) {
    py::dict dict;
    for (const Map::Item& item : map) Add(dict, item);
    return dict;
  }

  py::object AllOf(const PerRank& own) {
    return own.all().empty() ? py::none() : LiftMap(own.all());
  }

  void WriteMap(const Slot& slot, const Map& loaded) {
    auto child = slot.children.begin();
    size_t position = 0;
    for (const Map::Item& item : loaded) {
      if (position >= slot.size) {
        const Typed* typed = item.value.As<Typed>();
        if (typed == nullptr || typed->type != "class") Add(slot.entries, item);
      } else if (child != slot.children.end() && child->position == position) {
        const py::object value = At(item.key, [&] { return WriteBack(*child, item.value); });
        if (!value.is(child->source)) slot.entries[child->key] = value;
        ++child;
      }
      ++position;
    }
  }

  py::object WriteSequence(const Slot& slot, const std::vector<State>& loaded) {
    // `items` is the source itself if that is a list, and a copy if it is a tuple.
    const py::list items = slot.source;
    bool changed = false;
    for (const Slot& child : slot.children) {
      const py::object value =
          At(child.position, [&] { return WriteBack(child, loaded[child.position]); });
      changed |= !value.is(child.source);
      items[child.position] = value;
    }
    if (!changed || items.is(slot.source)) return slot.source;
    return py::tuple(items);
  }

  void WritePerRank(const Slot& slot, const PerRank& loaded) {
    for (const Slot& child : slot.children) {
      slot.source.attr("value") = WriteBack(child, loaded.value());
    }
    slot.source.attr("all") = AllOf(loaded);
  }

  const py::object call_;
  // The path of the node that is being converted. After an error, the key to name.
  Path path_;
};

}  // namespace

absl::StatusOr<py::object> Converter::WriteBack(const Slot& slot, const State& loaded) {
  Lifting lifting(call_);
  return lifting.Run([&] {
    TensorTable::RaiseVersions();
    return lifting.WriteBack(slot, loaded);
  });
}

absl::StatusOr<py::object> Converter::Lift(const State& state) {
  Lifting lifting(call_);
  return lifting.Run([&] { return lifting.Lift(state); });
}

}  // namespace shardkeep::python
