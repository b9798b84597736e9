#include "shardkeep/storage/foreign/torch/pickled_values.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/planner/dtype.h"
#include "shardkeep/planner/path.h"
#include "shardkeep/storage/foreign/torch/pickled_scalars.h"

namespace shardkeep::pickle {
namespace {

using proto::Value;
using NodeKind = Node::Kind;

constexpr size_t kLongestAttribute = 256;

// Returns whether the node is a call of getattr on a class. A nested class is pickled that way
// before protocol 4, and a method in every protocol.
bool IsAttribute(const Node& node) {
  return node.kind == NodeKind::kCall && node.Name() == "builtins.getattr" &&
         (node.Argument(0).kind == NodeKind::kGlobal ||
          node.Argument(0).Name() == "builtins.getattr");
}

std::string QualifiedName(const Node& node) {
  std::string attributes;
  const Node* owner = &node;
  for (size_t i = 0; i < kMaxDepth && IsAttribute(*owner); ++i, owner = &owner->Argument(0)) {
    attributes.insert(0, "." + std::string(owner->Argument(1).text.substr(0, kLongestAttribute)));
  }
  return owner->kind == NodeKind::kGlobal ? std::string(owner->text) + attributes : "";
}

class ValueMaker {
 public:
  ValueMaker(Visits& visits, Visits& optional) : visits_(visits), optional_(optional) {}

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

 private:
  absl::Status Visit(size_t depth, int64_t count = 1) {
    return (within_.empty() ? visits_ : optional_).Add(depth, count);
  }

  absl::Status ConvertAll(const Nodes& nodes, size_t depth, Value::Sequence& out) {
    for (const Node* node : nodes) SK_RETURN_IF_ERROR(Convert(*node, depth + 1, *out.add_items()));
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
      // Protocol 2 has Python 2's names for int and str.
      parts.add_items()->set_text(factory.is_none()   ? "None"
                                  : name == "long"    ? "int"
                                  : name == "unicode" ? "str"
                                                      : std::string(name));
    }
    return ConvertPairs(pairs, depth + 1, *parts.add_items()->mutable_list());
  }

  absl::Status ConvertPairs(const Nodes& pairs, size_t depth, Value::Sequence& list) {
    for (size_t i = 0; i < pairs.size(); i += 2) {
      SK_RETURN_IF_ERROR(
          ConvertAll({pairs[i], pairs[i + 1]}, depth + 1, *list.add_items()->mutable_tuple()));
    }
    return absl::OkStatus();
  }

  // Charges for the length of a string of bytes. Decoding one takes time even if the result is not
  // used.
  absl::Status VisitText(const Node& node) {
    const int64_t size = std::ssize(node.text) + std::ssize(node.Argument(0).text);
    return size < 8 * kBytesPerVisit ? absl::OkStatus() : Visit(0, size / (8 * kBytesPerVisit));
  }

  absl::Status SetBytes(std::string bytes, Value& out) {
    SK_RETURN_IF_ERROR(Visit(0, std::ssize(bytes) / kBytesPerVisit));
    out.set_data(std::move(bytes));
    return absl::OkStatus();
  }

  // Converts a NumPy array or scalar. The result is opaque unless the dtype is simple and the
  // elements are in row-major order.
  absl::Status ConvertNumPy(const char* type, const Node& dtype, const Node& shape,
                            const Node& data, bool by_columns, size_t depth, Value& out) {
    const std::string_view code = dtype.Argument(0).text.substr(0, 16);
    SK_RETURN_IF_ERROR(VisitText(data));
    std::optional<std::string> bytes = BytesOf(data);
    if (dtype.ShortName() != "dtype" || dtype.state == nullptr || !bytes || by_columns ||
        code.find_first_of("biufcSU") != 0) {
      SetOpaque(type, out);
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
      if (name == "builtins.complex" || name == "builtins.slice") {
        return ConvertAll(arguments, depth, Typed(out, type.c_str()));
      }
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
    if (ReadStandardScalar(node, out)) return Visit(0, std::ssize(first.text) / kBytesPerVisit);
    return ConvertUnknown(node, depth, out);
  }

  // Converts an object of an unknown class into an opaque value, with its contents if possible. A
  // failure in a nested object drops the contents of the outermost one, so that no object is kept
  // with a hole in it.
  absl::Status ConvertUnknown(const Node& node, size_t depth, Value& out) {
    const std::string name = ClassOf(node);
    SetOpaque(name.empty() ? "an object" : name, out);
    SK_RETURN_IF_ERROR(Visit(0, std::ssize(name) / kBytesPerVisit));
    if (node.kind == NodeKind::kGlobal || IsAttribute(node)) return absl::OkStatus();
    if (!within_.empty()) return AddContents(node, depth, *out.mutable_typed());
    const bool kept = AddContents(node, depth, *out.mutable_typed()).ok();
    within_.clear();
    if (!kept) SetOpaque(name.empty() ? "an object" : name, out);
    return absl::OkStatus();
  }

  absl::Status AddContents(const Node& node, size_t depth, Value::Sequence& parts) {
    if (node.kind != NodeKind::kCall || !node.arguments->is_sequence() || node.has_keywords ||
        IsAnyTensor(node) || std::ranges::count(within_, &node) > 0) {
      return absl::UnimplementedError("it is no tree of plain values");
    }
    within_.push_back(&node);
    SK_RETURN_IF_ERROR(Visit(depth + 1));
    // Protocol 1 makes an object from its class, a built-in base, and a value of that or None.
    const bool reconstructs = node.ShortName() == "_reconstructor";
    const Nodes value = node.Argument(2).is_none() ? Nodes() : Nodes{&node.Argument(2)};
    SK_RETURN_IF_ERROR(ConvertAll(reconstructs ? value : node.arguments->items, depth + 1,
                                  *parts.add_items()->mutable_tuple()));
    Value& state = *parts.add_items();
    if (node.state != nullptr) SK_RETURN_IF_ERROR(Convert(*node.state, depth + 1, state));
    Value::Sequence& items = *parts.add_items()->mutable_list();
    Value::Sequence& pairs = *parts.add_items()->mutable_list();
    SK_RETURN_IF_ERROR(node.has_pairs ? ConvertPairs(node.items, depth + 1, pairs)
                                      : ConvertAll(node.items, depth + 1, items));
    within_.pop_back();
    return absl::OkStatus();
  }

  // Converts a torch.device or a path into its text. A device's arguments are its kind and number,
  // and a path's are its steps.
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

  Visits& visits_;
  Visits& optional_;
  // The unknown objects whose contents are being converted, the outermost first.
  Nodes within_;
};

}  // namespace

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

// Protocol 2 stores bytes as Latin-1 text in a call of _codecs.encode, and Python 2 stores them as
// its own strings.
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

// For a tensor subclass, and under protocol 1 for any object, the callee is a helper function and
// the class is one of its arguments.
std::string ClassOf(const Node& node) {
  if (node.kind != NodeKind::kCall || IsAttribute(node)) return QualifiedName(node);
  if (node.ShortName() == "_rebuild_from_type_v2") return QualifiedName(node.Argument(1));
  return QualifiedName(node.ShortName() == "_reconstructor" ? node.Argument(0) : *node.callee);
}

bool IsReference(const Node& node) {
  return node.kind == NodeKind::kCall &&
         node.Name() == "torch_xla.utils.serialization.TensorReference";
}

bool IsAnyTensor(const Node& node) {
  return IsReference(node) ||
         (node.Name().starts_with("torch.") && node.ShortName().starts_with("_rebuild_"));
}

Value::Sequence& Typed(Value& out, const char* type) {
  out.mutable_typed()->add_items()->set_text(type);
  return *out.mutable_typed();
}

void SetOpaque(std::string_view description, Value& out) {
  out.Clear();
  Typed(out, "opaque").add_items()->set_text(std::string(description));
}

absl::Status Visits::Add(size_t depth, int64_t count) {
  if (depth > kMaxDepth) {
    return absl::DataLossError(absl::StrCat("it is nested more than ", kMaxDepth, " deep"));
  }
  made += count;
  if (made <= most) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("it unfolds into over ", most, " objects"));
}

absl::StatusOr<Value> ValueOf(const Node& node, Visits& visits, Visits& optional) {
  Value value;
  SK_RETURN_IF_ERROR(ValueMaker(visits, optional).Convert(node, 0, value));
  return value;
}

}  // namespace shardkeep::pickle
