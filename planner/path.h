// Paths from the root of a state to its nodes. State addresses its nodes with these keys, the
// catalog names its entries by path, and the matcher in dcp/load/match/ compares the two.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardkeep {

// One step of a path: a key of a map, or a position in a list or tuple. The number 25 and the name
// "25" are different keys.
class Key {
 public:
  enum class Kind : uint8_t { kName, kNumber, kListIndex, kTupleIndex };

  Key(std::string name) : kind_(Kind::kName), name_(std::move(name)) {}
  Key(const char* name) : Key(std::string(name)) {}
  template <std::integral T>
  Key(T number) : Key(Kind::kNumber, static_cast<int64_t>(number)) {}
  Key(Kind kind, int64_t number) : kind_(kind), number_(number) {}

  Kind kind() const { return kind_; }
  bool is_position() const { return kind_ >= Kind::kListIndex; }
  const std::string& name() const { return name_; }
  int64_t number() const { return number_; }
  // Returns the name, or the number in decimal.
  std::string Text() const { return kind_ == Kind::kName ? name_ : std::to_string(number_); }

  // A position in a list equals that position in a tuple, so either loads into the other.
  bool operator==(const Key& other) const {
    return family() == other.family() && number_ == other.number_ && name_ == other.name_;
  }
  template <typename H>
  friend H AbslHashValue(H state, const Key& key) {
    return H::combine(std::move(state), key.family(), key.number_, key.name_);
  }

 private:
  Kind family() const { return is_position() ? Kind::kListIndex : kind_; }

  Kind kind_;
  int64_t number_ = 0;
  std::string name_;
};

using Path = std::vector<Key>;

// The deepest nesting of maps and lists in a state.
inline constexpr size_t kMaxDepth = 48;

// Returns the steps of `path` joined by dots. Different paths can have the same dotted name, as
// {"a", "b"} and {"a.b"} do.
std::string Dotted(const Path& path);

// Internal. Returns the dotted name of `path`, quoted and safe to print.
std::string Quoted(const Path& path);

// Internal. Returns whether `first` comes before `second` in an order that is the same on every
// rank. A path comes before the paths under it.
bool Precedes(const Path& first, const Path& second);

// Internal. Returns what remains of `path` after the dotted name `prefix`, or nullopt if the path
// does not lie at or under that name. The prefix may end inside a key that has dots of its own:
// {"model", "fc.weight"} without "model.fc" is {"weight"}.
std::optional<Path> StripPrefix(const Path& path, std::string_view prefix);

}  // namespace shardkeep
