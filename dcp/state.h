// The state of a training job: a tree of tensors and plain values. Users build a State and pass it
// to Save, Load and the other calls; python/binding/ builds one from Python objects. A plain value
// is one that holds no tensor, PerRank or stateful object.
//
//   State state = Map{{"model", Module(*model)}, {"step", Ref(step)}, {"mean", tensor}};
//
// Copying a State copies the tree and its plain values, and shares tensors and stateful objects.
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "shardkeep/dcp/dtensor.h"
#include "shardkeep/planner/path.h"

namespace shardkeep {

class State;
class Stateful;

using None = std::monostate;

// An integer beyond int64_t, as decimal digits after an optional minus sign.
struct BigInt {
  std::string digits;
  bool operator==(const BigInt&) const = default;
};

// Binary data, like Python's bytes. A std::string in a State is text.
struct Bytes {
  std::string data;
  // For language bindings: if not null, the caller's memory, which is used in place of `data`. The
  // pointer keeps the memory alive, and a save has read it by the time its call returns. Always
  // null in the Bytes that a load gives.
  std::shared_ptr<const std::string_view> lent = nullptr;

  std::string_view view() const { return lent != nullptr ? *lent : std::string_view(data); }
  bool operator==(const Bytes& other) const { return view() == other.view(); }
};

// The base of List and Tuple, which are separate types so that Python gets each type back.
struct Sequence {
  std::vector<State> items;
};
struct List : Sequence {
  List();
  List(std::initializer_list<State> values);
};
struct Tuple : Sequence {
  Tuple();
  Tuple(std::initializer_list<State> values);
};

// A plain value of a type that C++ does not have, such as a Python set: the name of the type, and
// the plain values that it is made of. docs/format.md lists the names.
struct Typed {
  std::string type;
  std::vector<State> parts;
};

// A map from keys to States. Keys are strings or integers, and keep the order in which they were
// added. Adding a key moves no value, so references to values stay valid.
class Map {
 public:
  struct Item;

  Map();
  Map(std::initializer_list<Item> items);
  Map(const Map& other);
  Map(Map&& other) noexcept;
  Map& operator=(Map other) noexcept;
  ~Map();

  // Returns the value at `key`, after adding None there if the key is absent.
  State& operator[](const Key& key);
  // Returns the value at `key`, or null if the key is absent.
  const State* Find(const Key& key) const;

  size_t size() const { return index_.size(); }
  bool empty() const { return index_.empty(); }
  std::list<Item>::const_iterator begin() const;
  std::list<Item>::const_iterator end() const;

 private:
  std::list<Item> items_;
  absl::flat_hash_map<Key, State*> index_;
};

// What a load does with a PerRank when the job's PerRank keys are not the ones that were saved, as
// after a change in the number of ranks.
enum class OnResize : uint8_t {
  // Fail the load.
  kError,
  // Leave the value as it is, with a warning.
  kSkip,
  // Leave the value as it is, and put every saved value in all().
  kAll,
  // Load the value on ranks whose key was saved, and leave it as it is on the others, with a
  // warning. For RNG state.
  kKeep,
};

// State that is each rank's own, such as a data loader's position. A PerRank may hold anything but
// a DTensor or another PerRank. A rank loads the value that was saved under its `key`, which is the
// rank unless one is given, such as a data-parallel index.
class PerRank {
 public:
  explicit PerRank(State value, std::optional<int64_t> key = std::nullopt,
                   OnResize on_resize = OnResize::kError);
  PerRank(State value, OnResize on_resize);

  State& value();
  const State& value() const;
  std::optional<int64_t> key() const { return key_; }
  OnResize on_resize() const { return on_resize_; }
  // Returns the values of all ranks, by key. Filled by Read, by Gather, and by a load that applied
  // OnResize::kAll; emptied by any other load.
  Map& all() { return all_; }
  const Map& all() const { return all_; }

 private:
  // Always holds one item. State is not a complete type yet, which a vector allows.
  std::vector<State> value_;
  std::optional<int64_t> key_;
  OnResize on_resize_;
  Map all_;
};

// One node of a state tree: a plain value, a container, a tensor, a PerRank or a stateful object.
class State {
 public:
  using Tensor = std::shared_ptr<const Array>;
  using Object = std::shared_ptr<Stateful>;
  using Variant = std::variant<None, bool, int64_t, BigInt, double, std::string, Bytes, List, Tuple,
                               Typed, Map, Tensor, DTensor, PerRank, Object>;

  State() = default;
  template <std::integral T>
  State(T number) {
    if constexpr (std::same_as<T, bool>) {
      value_ = number;
    } else if (std::in_range<int64_t>(+number)) {
      value_ = static_cast<int64_t>(number);
    } else {
      value_ = BigInt{std::to_string(number)};
    }
  }
  template <std::floating_point T>
  State(T number) : value_(static_cast<double>(number)) {}
  State(const char* text) : value_(std::string(text)) {}
  State(std::nullptr_t) {}
  State(None /*none*/) {}
  State(std::string text) : value_(std::move(text)) {}
  State(BigInt number) : value_(std::move(number)) {}
  State(Bytes bytes) : value_(std::move(bytes)) {}
  State(List list) : value_(std::move(list)) {}
  State(Tuple tuple) : value_(std::move(tuple)) {}
  State(Typed typed) : value_(std::move(typed)) {}
  State(Map map) : value_(std::move(map)) {}
  // A tensor that is not a DTensor is assumed to be the same on every rank that has it, and a save
  // checks that.
  State(const at::Tensor& tensor);
  State(Tensor tensor) : value_(std::move(tensor)) {}
  State(DTensor tensor) : value_(std::move(tensor)) {}
  State(PerRank value) : value_(std::move(value)) {}
  template <std::derived_from<Stateful> T>
  State(std::shared_ptr<T> object) : value_(Object(std::move(object))) {}

  // Returns a pointer to the value if it is a T, and null if not. T is one of Variant's types.
  template <typename T>
  T* As() {
    return std::get_if<T>(&value_);
  }
  template <typename T>
  const T* As() const {
    return std::get_if<T>(&value_);
  }
  const Variant& variant() const { return value_; }
  // Returns the items of a list or a tuple, or null for any other node.
  const std::vector<State>* items() const;
  // Returns the node's tensor, which for a DTensor is the local one. Returns an undefined tensor
  // for any other node.
  at::Tensor tensor() const;

  // Returns whether neither this node nor any node under it is a tensor, a PerRank or a stateful
  // object.
  bool is_plain() const;

  // Returns the child at `key`: an existing position of a list or tuple, or a key of a map, which
  // is added if it is absent. In every other case, including a position beyond the end of a list,
  // the node is first replaced by an empty map. Use Find where that would be a mistake.
  State& operator[](const Key& key);
  // Returns the node at a path through maps, lists and tuples, or null if there is none.
  const State* Find(const Path& path) const;

  // Plain values are equal by type and contents, floats by their bits, and maps in their order. A
  // State that is not plain equals nothing, not even itself.
  bool operator==(const State& other) const;

 private:
  Variant value_;
};

struct Map::Item {
  Key key;
  State value;
};

// Returns `state` as Python would show it: {'lr': 0.001, 'betas': (0.9, 0.999)}. The text is safe
// to print, because control characters are escaped.
std::string ToString(const State& state);

}  // namespace shardkeep
