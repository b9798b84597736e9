#include "shardkeep/storage/formats/torch_tree.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/proto/value.pb.h"

namespace shardkeep {
namespace {

using pickle::Node;
using proto::Value;
using NodeKind = Node::Kind;
using Nodes = std::vector<const Node*>;

Value::Sequence& Typed(Value& out, const char* type) {
  out.mutable_typed()->add_items()->set_text(type);
  return *out.mutable_typed();
}

void Opaque(std::string_view description, Value& out) {
  out.Clear();
  Typed(out, "opaque").add_items()->set_text(std::string(description));
}

// For the user: the class of an object, which for a tensor subclass is not what is called.
std::string_view ClassOf(const Node& node) {
  const std::string_view name = node.ShortName() == "_rebuild_from_type_v2"
                                    ? node.Argument(1).Name()
                                : node.ShortName() == "_reconstructor" ? node.Argument(0).Name()
                                                                       : node.Name();
  return name.empty() ? "an object" : name;
}

// Protocol 2 has bytes as text with a character for each, and Python 2 as its own strings.
std::optional<std::string> BytesOf(const Node& node) {
  if (node.kind == NodeKind::kBytes || node.kind == NodeKind::kText) return std::string(node.text);
  if (node.Name() == "builtins.bytes" && node.kind == NodeKind::kCall && node.Argument(0).is_none())
    return "";
  if (node.Name() != "_codecs.encode" || node.Argument(1).text != "latin1") return std::nullopt;
  const std::string_view text = node.Argument(0).text;
  std::string bytes;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto lead = static_cast<uint8_t>(text[i]);
    if (lead >= 0x80 && ((lead & 0xfe) != 0xc2 || ++i == text.size())) return std::nullopt;
    bytes += lead < 0x80 ? text[i] : static_cast<char>(lead << 6 | (text[i] & 0x3f));
  }
  return bytes;
}

// Keys and values in turn, for a dict and for the standard classes that are like one.
std::optional<Nodes> PairsOf(const Node& node) {
  if (node.kind == NodeKind::kDict) return node.items;
  if (node.kind != NodeKind::kCall || (!node.has_pairs && !node.items.empty())) return std::nullopt;
  const std::string_view name = node.Name();
  if (name == "argparse.Namespace" || name == "types.SimpleNamespace") {
    return node.state != nullptr && node.state->kind == NodeKind::kDict ? node.state->items
                                                                        : Nodes();
  }
  if (name != "collections.OrderedDict" && name != "collections.Counter" &&
      name != "collections.defaultdict") {
    return std::nullopt;
  }
  const Node& first = node.Argument(0);
  Nodes pairs = first.kind == NodeKind::kDict ? first.items : Nodes();
  for (size_t i = 0; first.is_sequence() && i < first.items.size(); ++i) {
    pairs.insert(pairs.end(), {&first[i][0], &first[i][1]});
  }
  pairs.insert(pairs.end(), node.items.begin(), node.items.end());
  return pairs;
}

bool HasOrdinaryKeys(const Nodes& pairs) {
  for (size_t i = 0; i < pairs.size(); i += 2) {
    if (pairs[i]->kind != NodeKind::kText && pairs[i]->kind != NodeKind::kInteger) return false;
  }
  return true;
}

// Whether a key's parent is spread into paths even if it holds no tensor.
bool IsOrdinaryMap(const Node& node) {
  return node.kind == NodeKind::kDict || node.Name() == "collections.OrderedDict";
}

bool IsReference(const Node& node) {
  return node.kind == NodeKind::kCall &&
         node.Name() == "torch_xla.utils.serialization.TensorReference";
}

class Walker {
 public:
  Walker(Path base, int64_t most_visits) : path_(std::move(base)), most_visits_(most_visits) {}

  absl::Status Walk(const Node& node) {
    SK_RETURN_IF_ERROR(Visit(path_.size()));
    TorchLeaf leaf{.path = path_};
    SK_ASSIGN_OR_RETURN(std::optional<TorchTensor> tensor, TorchTensor::Of(node));
    SK_ASSIGN_OR_RETURN(const bool sharded, ReadShards(node, leaf));
    SK_RETURN_IF_ERROR(Visit(0, std::ssize(leaf.parts)));
    if (tensor) {
      leaf.Hold(*std::move(tensor));
    } else if (IsReference(node)) {
      leaf.kind = TorchLeaf::Kind::kReference;
      SK_ASSIGN_OR_RETURN(leaf.reference, node.Attribute("tid").Count("a tensor's number"));
    } else if (!sharded) {
      SK_ASSIGN_OR_RETURN(const bool spread, Spread(node));
      if (spread) return absl::OkStatus();
      Value value;
      SK_RETURN_IF_ERROR(Convert(node, 0, value));
      leaf.value = value.SerializeAsString();
    }
    // A catalog is a map.
    if (leaf.path.empty()) leaf.path = {leaf.kind == TorchLeaf::Kind::kValue ? "value" : "tensor"};
    for (const Key& key : leaf.path)
      SK_RETURN_IF_ERROR(Visit(0, 1 + std::ssize(key.name()) / kBytesPerVisit));
    leaves.push_back(std::move(leaf));
    return absl::OkStatus();
  }

  const Path& path() const { return path_; }

  std::vector<TorchLeaf> leaves;

 private:
  absl::Status Visit(size_t depth, int64_t count = 1) {
    if (depth > kMaxDepth) {
      path_.resize(std::min<size_t>(path_.size(), 4), 0);
      return absl::DataLossError(absl::StrCat("it is nested more than ", kMaxDepth, " deep"));
    }
    visits_ += count;
    if (visits_ <= most_visits_) return absl::OkStatus();
    return absl::DataLossError(absl::StrCat("it unfolds into over ", most_visits_, " objects"));
  }

  absl::StatusOr<bool> HoldsTensors(const Node& node, size_t depth) {
    SK_RETURN_IF_ERROR(Visit(depth));
    if (node.Name().starts_with("torch.") && node.ShortName().starts_with("_rebuild_")) return true;
    if (IsReference(node)) return true;
    const Nodes items = node.is_sequence() ? node.items : PairsOf(node).value_or(Nodes());
    SK_RETURN_IF_ERROR(Visit(depth, std::ssize(items) / kBytesPerVisit));
    for (const Node* item : items) {
      SK_ASSIGN_OR_RETURN(const bool holds, HoldsTensors(*item, depth + 1));
      if (holds) return true;
    }
    return false;
  }

  absl::Status WalkChild(Key key, const Node& child) {
    path_.push_back(std::move(key));
    SK_RETURN_IF_ERROR(Walk(child));
    path_.pop_back();
    return absl::OkStatus();
  }

  // Walks the items of a container, unless that is one value.
  absl::StatusOr<bool> Spread(const Node& node) {
    const Nodes pairs = PairsOf(node).value_or(Nodes());
    const bool is_map = !pairs.empty() && HasOrdinaryKeys(pairs);
    if (!is_map && !node.is_sequence())
      return path_.empty() && pairs.empty() && IsOrdinaryMap(node);
    if (!IsOrdinaryMap(node)) {
      SK_ASSIGN_OR_RETURN(const bool holds, HoldsTensors(node, path_.size()));
      // Lightning lists its schedulers, and each must be a part of its own.
      const bool lists_parts =
          !path_.empty() && path_.back() == "lr_schedulers" && !node.items.empty();
      if (!holds && !lists_parts) return false;
    }
    for (size_t i = 0; i < pairs.size(); i += 2) {
      const Node& key = *pairs[i];
      SK_RETURN_IF_ERROR(
          WalkChild(key.kind == NodeKind::kText ? Key(std::string(key.text)) : Key(key.number),
                    *pairs[i + 1]));
    }
    const Key::Kind step = path_.empty()                  ? Key::Kind::kNumber
                           : node.kind == NodeKind::kList ? Key::Kind::kListIndex
                                                          : Key::Kind::kTupleIndex;
    for (int64_t i = 0; !is_map && i < std::ssize(node.items); ++i) {
      SK_RETURN_IF_ERROR(WalkChild(Key(step, i), node[i]));
    }
    return true;
  }

  absl::Status ConvertAll(const Nodes& nodes, size_t depth, Value::Sequence& out) {
    for (const Node* node : nodes) SK_RETURN_IF_ERROR(Convert(*node, depth + 1, *out.add_items()));
    return absl::OkStatus();
  }

  absl::Status Convert(const Node& node, size_t depth, Value& out) {
    SK_RETURN_IF_ERROR(Visit(depth, 1 + std::ssize(node.text) / kBytesPerVisit));
    switch (node.kind) {
      case NodeKind::kNone:
        break;
      case NodeKind::kBool:
        out.set_boolean(node.number != 0);
        break;
      case NodeKind::kInteger:
        out.set_integer(node.number);
        break;
      case NodeKind::kBigInteger:
        out.set_big_integer(std::string(node.text));
        break;
      case NodeKind::kReal:
        out.set_real(node.real);
        break;
      case NodeKind::kText:
        out.set_text(std::string(node.text));
        break;
      case NodeKind::kList:
        return ConvertAll(node.items, depth, *out.mutable_list());
      case NodeKind::kTuple:
        return ConvertAll(node.items, depth, *out.mutable_tuple());
      case NodeKind::kSet:
      case NodeKind::kFrozenSet:
        return ConvertMembers(node.kind == NodeKind::kSet ? "set" : "frozenset", node, depth, out);
      default:
        if (const std::optional<Nodes> pairs = PairsOf(node))
          return ConvertMap(node, *pairs, depth, out);
        return ConvertObject(node, depth, out);
    }
    return absl::OkStatus();
  }

  absl::Status ConvertMembers(const char* type, const Node& list, size_t depth, Value& out) {
    return ConvertAll(list.items, depth + 1, *Typed(out, type).add_items()->mutable_list());
  }

  absl::Status ConvertMap(const Node& node, const Nodes& pairs, size_t depth, Value& out) {
    const std::string type(node.kind == NodeKind::kDict ? "dict" : node.ShortName());
    if (HasOrdinaryKeys(pairs) && type == "dict")
      return ConvertAll(pairs, depth, *out.mutable_map());
    if (HasOrdinaryKeys(pairs) && type.ends_with("Namespace")) {
      return ConvertAll(pairs, depth + 1, *Typed(out, type.c_str()).add_items()->mutable_map());
    }
    const Node& factory = node.Argument(0);
    const bool is_known = factory.is_none() || factory.Name().starts_with("builtins.");
    Value::Sequence& parts = Typed(out, type == "defaultdict" && !is_known ? "dict" : type.c_str());
    if (type == "defaultdict" && is_known) {
      const std::string_view name = factory.ShortName();
      // Protocol 2 has Python 2's names for two of them.
      parts.add_items()->set_text(factory.is_none()   ? "None"
                                  : name == "long"    ? "int"
                                  : name == "unicode" ? "str"
                                                      : std::string(name));
    }
    Value::Sequence& list = *parts.add_items()->mutable_list();
    for (size_t i = 0; i < pairs.size(); i += 2) {
      SK_RETURN_IF_ERROR(
          ConvertAll({pairs[i], pairs[i + 1]}, depth + 2, *list.add_items()->mutable_tuple()));
    }
    return absl::OkStatus();
  }

  // Bytes cost time even where they turn out to be of no use.
  absl::Status VisitText(const Node& node) {
    const int64_t size = std::ssize(node.text) + std::ssize(node.Argument(0).text);
    return size < 8 * kBytesPerVisit ? absl::OkStatus() : Visit(0, size / (8 * kBytesPerVisit));
  }

  absl::Status SetBytes(std::string bytes, Value& out) {
    SK_RETURN_IF_ERROR(Visit(0, std::ssize(bytes) / kBytesPerVisit));
    out.set_data(std::move(bytes));
    return absl::OkStatus();
  }

  // Opaque unless the dtype is simple and the elements are in row-major order.
  absl::Status ConvertNumPy(const char* type, const Node& dtype, const Node& shape,
                            const Node& data, bool by_columns, size_t depth, Value& out) {
    const std::string_view code = dtype.Argument(0).text.substr(0, 16);
    SK_RETURN_IF_ERROR(VisitText(data));
    std::optional<std::string> bytes = BytesOf(data);
    if (dtype.ShortName() != "dtype" || dtype.state == nullptr || !bytes || by_columns ||
        code.find_first_of("biufcSU") != 0) {
      Opaque(type, out);
      return absl::OkStatus();
    }
    Value::Sequence& parts = Typed(out, type);
    parts.add_items()->set_text(std::string((*dtype.state)[1].text.substr(0, 1)) +
                                std::string(code));
    SK_RETURN_IF_ERROR(ConvertAll(shape.items, depth + 1, *parts.add_items()->mutable_tuple()));
    return SetBytes(*std::move(bytes), *parts.add_items());
  }

  absl::Status ConvertObject(const Node& node, size_t depth, Value& out) {
    const std::string_view name = node.Name();
    const std::string type(node.ShortName());
    const Node& first = node.Argument(0);
    SK_RETURN_IF_ERROR(VisitText(first));
    if (node.state != nullptr) SK_RETURN_IF_ERROR(VisitText((*node.state)[0]));
    if (std::optional<std::string> bytes = BytesOf(node)) return SetBytes(*std::move(bytes), out);
    if (node.kind == NodeKind::kGlobal && name == "torch." + type && DTypeNamed(type)) {
      Typed(out, "torch.dtype").add_items()->set_text(type);
      return absl::OkStatus();
    }
    if (node.kind == NodeKind::kCall && node.arguments->is_sequence()) {
      const Nodes& arguments = node.arguments->items;
      if ((name == "builtins.set" || name == "builtins.frozenset" || name == "torch.Size") &&
          first.is_sequence()) {
        return ConvertMembers(type == "Size" ? "torch.Size" : type.c_str(), first, depth, out);
      }
      if (name == "_io.BytesIO" && node.state != nullptr && BytesOf((*node.state)[0])) {
        return SetBytes(BytesOf((*node.state)[0]).value_or(""), *Typed(out, "BytesIO").add_items());
      }
      if (name == "collections.deque" && first.items.empty() && !node.has_pairs) {
        SK_RETURN_IF_ERROR(ConvertMembers("deque", node, depth, out));
        return Convert(node.Argument(1), depth + 1, *out.mutable_typed()->add_items());
      }
      if (name.starts_with("numpy.") && type == "_frombuffer") {
        return ConvertNumPy("numpy.ndarray", node.Argument(1), node.Argument(2), first,
                            node.Argument(3).text != "C", depth, out);
      }
      if (name == "builtins.complex") return ConvertAll(arguments, depth, Typed(out, "complex"));
      if (name == "builtins.range" || name == "builtins.xrange") {
        return ConvertAll(arguments, depth, Typed(out, "range"));
      }
      if (name == "builtins.bytearray" && (first.is_none() || BytesOf(first))) {
        return SetBytes(BytesOf(first).value_or(""), *Typed(out, "bytearray").add_items());
      }
      if (name == "torch.device" || (name.starts_with("pathlib.") && type.ends_with("PosixPath"))) {
        return ConvertName(type == "device"      ? "torch.device"
                           : type == "PosixPath" ? "Path"
                                                 : "PurePath",
                           arguments, out);
      }
      if (name.starts_with("numpy.") && type == "scalar") {
        return ConvertNumPy("numpy.scalar", first, Node(), node.Argument(1), false, depth, out);
      }
      if (name.starts_with("numpy.") && first.Name() == "numpy.ndarray" && node.state != nullptr) {
        const Node& state = *node.state;
        const bool by_columns = state[3].kind != NodeKind::kBool || state[3].number != 0;
        return ConvertNumPy("numpy.ndarray", state[2], state[1], state[4], by_columns, depth, out);
      }
    }
    Opaque(ClassOf(node), out);
    return absl::OkStatus();
  }

  // A device is made from its kind and number, and a path from its steps.
  absl::Status ConvertName(const char* type, const Nodes& steps, Value& out) {
    std::string name;
    for (const Node* step : steps) {
      SK_RETURN_IF_ERROR(Visit(0, 1 + std::ssize(step->text) / kBytesPerVisit));
      if (step->kind == NodeKind::kInteger) {
        absl::StrAppend(&name, ":", step->number);
      } else {
        name += (name.empty() || name.ends_with('/') ? "" : "/") + std::string(step->text);
      }
    }
    Typed(out, type).add_items()->set_text(name);
    return absl::OkStatus();
  }

  // After an error, where it was.
  Path path_;
  int64_t most_visits_;
  int64_t visits_ = 0;
};

}  // namespace

void TorchLeaf::Hold(TorchTensor tensor) {
  kind = Kind::kTensor;
  dtype = tensor.elements.dtype;
  shape = tensor.elements.shape;
  parts = {{Box::Whole(shape), std::move(tensor)}};
}

absl::StatusOr<std::vector<TorchLeaf>> LeavesOf(const pickle::Graph& graph, const Path& base) {
  Walker walker(base, MostVisits(graph));
  const absl::Status status = walker.Walk(*graph.root);
  if (status.ok()) return std::move(walker.leaves);
  return walker.path().empty() ? status : Within(Quoted(walker.path()), status);
}

std::string OpaqueValue(std::string_view description) {
  Value value;
  Opaque(description, value);
  return value.SerializeAsString();
}

}  // namespace shardkeep
