// Implements the containers, comparison and printing that dcp/state.h declares for users. The
// members that need LibTorch are in dcp/torch/tensor.cc.
#include "shardkeep/dcp/state.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "shardkeep/base/text.h"

namespace shardkeep {
namespace {

bool IsPositionIn(const std::vector<State>* items, const Key& key) {
  return items != nullptr && key.kind() != Key::Kind::kName && key.number() >= 0 &&
         key.number() < std::ssize(*items);
}

struct Equality {
  template <typename T>
  bool operator()(const T& a, const T& b) const {
    if constexpr (std::derived_from<T, Sequence>) {
      return a.items == b.items;
    } else if constexpr (std::same_as<T, Typed>) {
      return a.type == b.type && a.parts == b.parts;
    } else if constexpr (std::same_as<T, Map>) {
      return std::ranges::equal(a, b, [](const Map::Item& x, const Map::Item& y) {
        return x.key == y.key && x.value == y.value;
      });
    } else if constexpr (std::same_as<T, double>) {
      return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b);
    } else if constexpr (std::same_as<T, State::Tensor> || std::same_as<T, DTensor> ||
                         std::same_as<T, PerRank> || std::same_as<T, State::Object>) {
      return false;
    } else {
      return a == b;
    }
  }
};

struct Printer {
  std::string operator()(None /*none*/) const { return "None"; }
  std::string operator()(bool value) const { return value ? "True" : "False"; }
  std::string operator()(int64_t number) const { return absl::StrCat(number); }
  std::string operator()(const BigInt& number) const { return Printable(number.digits); }
  std::string operator()(double number) const {
    std::array<char, 32> digits{};
    std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
    return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
  }
  std::string operator()(const std::string& text) const { return Quoted(text); }
  std::string operator()(const Bytes& bytes) const { return "b" + Quoted(bytes.view()); }
  std::string operator()(const List& list) const { return "[" + Join(list.items) + "]"; }
  std::string operator()(const Tuple& tuple) const {
    return "(" + Join(tuple.items) + (tuple.items.size() == 1 ? ",)" : ")");
  }
  std::string operator()(const Typed& typed) const {
    return Printable(typed.type) + "(" + Join(typed.parts) + ")";
  }
  std::string operator()(const Map& map) const {
    const auto print = [](std::string* out, const Map::Item& item) {
      const bool named = item.key.kind() == Key::Kind::kName;
      absl::StrAppend(out, named ? Quoted(item.key.name()) : item.key.Text(), ": ",
                      ToString(item.value));
    };
    return "{" + absl::StrJoin(map, ", ", print) + "}";
  }
  std::string operator()(const State::Tensor& /*tensor*/) const { return "<tensor>"; }
  std::string operator()(const DTensor& /*tensor*/) const { return "<DTensor>"; }
  std::string operator()(const PerRank& own) const {
    return "PerRank(" + ToString(own.value()) + ")";
  }
  std::string operator()(const State::Object& /*object*/) const { return "<stateful object>"; }

  static std::string Join(const std::vector<State>& items) {
    return absl::StrJoin(items, ", ",
                         [](std::string* out, const State& item) { *out += ToString(item); });
  }
};

}  // namespace

List::List() = default;
List::List(std::initializer_list<State> values) : Sequence{values} {}
Tuple::Tuple() = default;
Tuple::Tuple(std::initializer_list<State> values) : Sequence{values} {}

Map::Map() = default;
Map::Map(Map&& other) noexcept = default;
Map::~Map() = default;

Map::Map(std::initializer_list<Item> items) {
  for (const Item& item : items) (*this)[item.key] = item.value;
}

Map::Map(const Map& other) {
  for (const Item& item : other) (*this)[item.key] = item.value;
}

Map& Map::operator=(Map other) noexcept {
  items_.swap(other.items_);
  index_.swap(other.index_);
  return *this;
}

State& Map::operator[](const Key& key) {
  if (key.is_position()) return (*this)[key.number()];
  if (const auto found = index_.find(key); found != index_.end()) return *found->second;
  items_.push_back({key, {}});
  return *(index_[key] = &items_.back().value);
}

const State* Map::Find(const Key& key) const {
  const auto found = index_.find(key);
  return found == index_.end() ? nullptr : found->second;
}

std::list<Map::Item>::const_iterator Map::begin() const { return items_.begin(); }
std::list<Map::Item>::const_iterator Map::end() const { return items_.end(); }

PerRank::PerRank(State value, std::optional<int64_t> key, OnResize on_resize)
    : key_(key), on_resize_(on_resize) {
  value_.push_back(std::move(value));
}

PerRank::PerRank(State value, OnResize on_resize)
    : PerRank(std::move(value), std::nullopt, on_resize) {}

State& PerRank::value() { return value_.front(); }
const State& PerRank::value() const { return value_.front(); }

const std::vector<State>* State::items() const {
  if (const auto* list = As<List>()) return &list->items;
  const auto* tuple = As<Tuple>();
  return tuple == nullptr ? nullptr : &tuple->items;
}

bool State::is_plain() const {
  if (const auto* all = items()) return std::ranges::all_of(*all, &State::is_plain);
  if (const auto* typed = As<Typed>()) return std::ranges::all_of(typed->parts, &State::is_plain);
  if (const auto* map = As<Map>())
    return std::ranges::all_of(*map, &State::is_plain, &Map::Item::value);
  return As<Tensor>() == nullptr && As<DTensor>() == nullptr && As<PerRank>() == nullptr &&
         As<Object>() == nullptr;
}

State& State::operator[](const Key& key) {
  if (IsPositionIn(items(), key)) {
    return (As<List>() != nullptr ? As<List>()->items : As<Tuple>()->items)[key.number()];
  }
  if (As<Map>() == nullptr) value_ = Map();
  return (*As<Map>())[key];
}

const State* State::Find(const Path& path) const {
  const State* node = this;
  for (const Key& key : path) {
    if (IsPositionIn(node->items(), key)) {
      node = &(*node->items())[key.number()];
      continue;
    }
    const Map* map = node->As<Map>();
    node = map == nullptr ? nullptr : map->Find(key);
    if (node == nullptr) break;
  }
  return node;
}

bool State::operator==(const State& other) const {
  return std::visit(
      [&]<typename T>(const T& mine) {
        const T* theirs = other.As<T>();
        return theirs != nullptr && Equality()(mine, *theirs);
      },
      value_);
}

std::string ToString(const State& state) { return std::visit(Printer(), state.variant()); }

}  // namespace shardkeep
