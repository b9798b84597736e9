// The plain values that the nodes of a pickle stand for. docs/format.md lists their types.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardkeep/proto/value.pb.h"
#include "shardkeep/storage/foreign/torch/pickle_parser.h"

namespace shardkeep::pickle {

using Nodes = std::vector<const Node*>;

// Keys and values in turn, for a dict and for the standard classes that are like one.
std::optional<Nodes> PairsOf(const Node& node);
// Whether all the keys are text or integers.
bool HasOrdinaryKeys(const Nodes& pairs);
// Nothing unless the node is bytes or text.
std::optional<std::string> BytesOf(const Node& node);

// "module.qualname" of a class or a function, or of an object's class. Empty if it is unknown.
std::string ClassOf(const Node& node);
// Whether it is torch_xla's stand-in for a tensor in another file.
bool IsReference(const Node& node);
// Whether it is that, or a tensor of any kind.
bool IsAnyTensor(const Node& node);

// Makes `out` a typed value, and returns it for its parts to be added.
proto::Value::Sequence& Typed(proto::Value& out, const char* type);

// A pickle can name one string any number of times. Each 32 bytes of it count as a visit.
inline constexpr int64_t kBytesPerVisit = 32;

// Keeps a walk over a graph finite.
struct Visits {
  // DataLoss if the depth is too great, or no visits are left.
  absl::Status Add(size_t depth, int64_t count = 1);

  int64_t most = 0;
  int64_t made = 0;
};

// An object of an unknown class becomes an opaque value. Its contents are charged to `optional`,
// and are left out if that runs out, or if they have a tensor or a cycle.
absl::StatusOr<proto::Value> ValueOf(const Node& node, Visits& visits, Visits& optional);

}  // namespace shardkeep::pickle
