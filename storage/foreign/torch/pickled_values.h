// Converts the nodes of a pickle into plain values, whose types docs/format.md lists.
// object_tree.cc calls ValueOf for each leaf that is no tensor. pickled_scalars.cc and
// xla_reader.cc use some of the helpers.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardkeep/proto/value.pb.h"
#include "shardkeep/storage/foreign/torch/pickle_parser.h"

namespace shardkeep::pickle {

using Nodes = std::vector<const Node*>;

// Returns the keys and values, in turn, of a dict, an OrderedDict, a Counter, a defaultdict or a
// namespace. Returns nullopt for any other node.
std::optional<Nodes> PairsOf(const Node& node);
// Returns whether all the keys in a result of PairsOf are text or integers.
bool HasOrdinaryKeys(const Nodes& pairs);
// Returns the contents of a bytes object or a string, and nullopt for any other node.
std::optional<std::string> BytesOf(const Node& node);

// Returns "module.qualname" of a class or a function, or of an object's class. Returns an empty
// string if the name is unknown.
std::string ClassOf(const Node& node);
// Returns whether the node is torch_xla's placeholder for a tensor in another file.
bool IsReference(const Node& node);
// Returns whether the node is a tensor of any kind, or torch_xla's placeholder for one.
bool IsAnyTensor(const Node& node);

// Makes `out` a typed value: a sequence that begins with the name of a Python type. Returns the
// sequence, for the caller to append the value's parts.
proto::Value::Sequence& Typed(proto::Value& out, const char* type);

// Replaces `out` with an opaque value: a placeholder for something that cannot be loaded, with a
// description for messages and listings.
void SetOpaque(std::string_view description, proto::Value& out);

// How many bytes of a string count as one visit. Strings must be charged by length, because a
// pickle can refer to one long string any number of times.
inline constexpr int64_t kBytesPerVisit = 32;

// A budget of visits to nodes, which keeps a walk over a graph finite.
struct Visits {
  // Charges `count` visits. Returns DataLoss if `depth` is over kMaxDepth or the budget is
  // exceeded.
  absl::Status Add(size_t depth, int64_t count = 1);

  int64_t most = 0;
  int64_t made = 0;
};

// Returns the plain value that `node` stands for, and charges the work to `visits`. An object of an
// unknown class becomes an opaque value. Such an object's contents are charged to `optional`, and
// are left out, with no error, if that budget runs out or if they have a tensor or a cycle.
absl::StatusOr<proto::Value> ValueOf(const Node& node, Visits& visits, Visits& optional);

}  // namespace shardkeep::pickle
