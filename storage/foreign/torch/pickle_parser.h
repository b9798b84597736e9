// Parses a pickle into a graph that only describes it. Nothing is imported, called or run.
// TorchArchive and dcp_reader.cc parse pickles, and the other readers in this folder walk the
// graph.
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

// The most bytes, and the most objects, that one pickle may have.
inline constexpr int64_t kLargestPickle = int64_t{1} << 30;
inline constexpr int64_t kMostNodes = 50'000'000;

// One Python object of a pickle. Nodes may be shared, and may form cycles.
struct Node {
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInteger,
    // An integer beyond int64_t. `text` has its decimal digits.
    kBigInteger,
    kReal,
    kText,
    kBytes,
    kList,
    kTuple,
    kSet,
    kFrozenSet,
    kDict,
    // A class or a function, by name. `text` is "module.name".
    kGlobal,
    // The object that calling `callee` with `arguments` would return.
    kCall,
    // An object that is stored outside the pickle, such as a storage. `arguments` is its id.
    kPersistent,
  };

  Kind kind = Kind::kNone;
  // For kCall: true if `items` are keys and values that were set on the object, as on a dict, and
  // false if they were appended, as to a list.
  bool has_pairs = false;
  // For kCall: whether the call also has keyword arguments, which are not kept.
  bool has_keywords = false;
  union {
    // For kBool and kInteger.
    int64_t number = 0;
    double real;
  };
  std::string_view text;
  // The items of a container. A dict has its keys and values in turn.
  std::vector<const Node*> items;
  const Node* callee = nullptr;
  const Node* arguments = nullptr;
  // The object that __setstate__ would be given, or null.
  const Node* state = nullptr;

  // The accessors below never fail. For whatever is not there they return a node of kind kNone, or
  // an empty string, so that calls can be chained.

  // Returns item `i` of a list or a tuple.
  const Node& operator[](size_t i) const;
  // Returns argument `i` of a call, or item `i` of a persistent id.
  const Node& Argument(size_t i) const;
  // Returns a dict's value for a key that is text.
  const Node& Entry(std::string_view key) const;
  // Returns an object's attribute, whether the object keeps its attributes in a dict or in slots.
  const Node& Attribute(std::string_view name) const;
  // Returns "module.name" of a global, or of the global that a call calls.
  std::string_view Name() const;
  // Returns Name() without the module, since classes move to other modules between releases.
  std::string_view ShortName() const;

  bool is_none() const { return kind == Kind::kNone; }
  bool is_sequence() const { return kind == Kind::kList || kind == Kind::kTuple; }

  // Returns the node's integer. Returns DataLoss, naming `what`, if the node is no integer or is
  // negative.
  absl::StatusOr<int64_t> Count(const char* what) const;
  // Returns the integers in a list, a tuple or a torch.Size. Returns DataLoss, naming `what`,
  // unless the node is such a sequence of at most kMaxDims integers, none of them negative.
  absl::StatusOr<Dims> Counts(const char* what) const;
};

// A parsed pickle, which owns its nodes.
struct Graph {
  // Parses the pickle that begins at offset `start` of `bytes`. Returns OutOfRange if the bytes end
  // too soon, and DataLoss for anything else that is wrong.
  static absl::StatusOr<Graph> Parse(std::shared_ptr<const std::string> bytes, size_t start = 0);

  // The Add functions make new nodes, from which a reader can put together another root. A dict
  // takes its keys and values in turn.
  const Node& AddText(std::string text);
  const Node& AddInteger(int64_t number);
  const Node& AddList(std::vector<const Node*> items);
  const Node& AddDict(std::vector<const Node*> pairs);

  const Node* root = nullptr;
  // The offset in `bytes` just after the pickle.
  size_t stop = 0;

  // The nodes, and the memory that their `text` points into. All of it stays in place when the
  // graph is moved.
  std::shared_ptr<const std::string> bytes;
  std::unique_ptr<std::deque<Node>> nodes = std::make_unique<std::deque<Node>>();
  std::unique_ptr<std::deque<std::string>> texts = std::make_unique<std::deque<std::string>>();
};

// Parses a pickle that `bytes` should have in full. One that ends too soon gives DataLoss, where
// Graph::Parse gives OutOfRange.
absl::StatusOr<Graph> ParseWhole(std::string bytes);

}  // namespace shardkeep::pickle
