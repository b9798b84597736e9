// Parsing a pickle into a graph that only describes it. Nothing is imported, called or run.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/planner/box.h"

namespace shardkeep::pickle {

inline constexpr int64_t kLargestPickle = int64_t{1} << 30;
inline constexpr int64_t kMostNodes = 50'000'000;

// Nodes may be shared, and may form cycles.
struct Node {
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInteger,
    // `text` has its decimal digits.
    kBigInteger,
    kReal,
    kText,
    kBytes,
    kList,
    kTuple,
    kSet,
    kFrozenSet,
    kDict,
    // `text` is "module.name".
    kGlobal,
    // What calling `callee` with `arguments` would return.
    kCall,
    // What the reader is to look up by `arguments`.
    kPersistent,
  };

  Kind kind = Kind::kNone;
  // For a call: whether `items` are keys and values, as a dict's are, and not appended ones.
  bool has_pairs = false;
  // For a call: whether it also has arguments by keyword, which are not kept.
  bool has_keywords = false;
  union {
    int64_t number = 0;
    double real;
  };
  std::string_view text;
  std::vector<const Node*> items;
  const Node* callee = nullptr;
  const Node* arguments = nullptr;
  // What __setstate__ would get.
  const Node* state = nullptr;

  // These give a node of kind kNone, or an empty result, for whatever is not there.

  // An item of a list or a tuple.
  const Node& operator[](size_t i) const;
  const Node& Argument(size_t i) const;
  // The value of a dict for a key that is text.
  const Node& Entry(std::string_view key) const;
  // Of an object, whether it keeps them in a dict or in slots.
  const Node& Attribute(std::string_view name) const;
  // "module.name" of a global, or of the one that is called.
  std::string_view Name() const;
  // The same without the module, which moves between releases.
  std::string_view ShortName() const;

  bool is_none() const { return kind == Kind::kNone; }
  bool is_sequence() const { return kind == Kind::kList || kind == Kind::kTuple; }

  // DataLoss, naming `what`, unless it is one that is not negative.
  absl::StatusOr<int64_t> Count(const char* what) const;
  // The same for a list, a tuple or a torch.Size of them.
  absl::StatusOr<Dims> Counts(const char* what) const;
};

struct Graph {
  // Parses the pickle that `bytes` has from `start`. OutOfRange if they end too soon, and DataLoss
  // for anything else that is wrong.
  static absl::StatusOr<Graph> Parse(std::shared_ptr<const std::string> bytes, size_t start = 0);

  const Node* root = nullptr;
  // Where the pickle ends.
  size_t stop = 0;

  // What the nodes are and point into. They stay in place when the graph moves.
  std::shared_ptr<const std::string> bytes;
  std::unique_ptr<std::deque<Node>> nodes = std::make_unique<std::deque<Node>>();
  std::unique_ptr<std::deque<std::string>> texts = std::make_unique<std::deque<std::string>>();
};

// For a pickle that should have been whole: DataLoss in place of OutOfRange.
absl::StatusOr<Graph> ParseWhole(std::string bytes);

}  // namespace shardkeep::pickle
