#include "shardkeep/storage/foreign/torch/object_tree.h"

#include <optional>

#include "absl/container/flat_hash_set.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/module_notes.h"
#include "shardkeep/storage/foreign/torch/pickled_values.h"

namespace shardkeep {
namespace {

using pickle::kBytesPerVisit;
using pickle::Node;
using pickle::Nodes;
using proto::Value;
using NodeKind = Node::Kind;

// Returns whether the node is a dict or an OrderedDict. Each key of such a map becomes a path of
// its own even if the map holds no tensor.
bool IsOrdinaryMap(const Node& node) {
  return node.kind == NodeKind::kDict || node.Name() == "collections.OrderedDict";
}

// Walks a pickled object, and collects its leaves and module notes in `tree`.
class Walker {
 public:
  Walker(Path base, int64_t most_visits)
      : path_(std::move(base)), visits_{most_visits}, optional_{most_visits} {}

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
      if (spread) return AddVersions(node);
      SK_ASSIGN_OR_RETURN(const Value value, ValueOf(node, visits_, optional_));
      leaf.value = value.SerializeAsString();
    }
    // The root of a catalog must be a map, so a bare value or tensor gets a key.
    if (leaf.path.empty()) leaf.path = {leaf.kind == TorchLeaf::Kind::kValue ? "value" : "tensor"};
    SK_RETURN_IF_ERROR(VisitPath(leaf.path));
    tree.leaves.push_back(std::move(leaf));
    return absl::OkStatus();
  }

  const Path& path() const { return path_; }

  TorchTree tree;

 private:
  absl::Status Visit(size_t depth, int64_t count = 1) { return visits_.Add(depth, count); }

  absl::Status VisitPath(const Path& path) {
    for (const Key& key : path)
      SK_RETURN_IF_ERROR(Visit(0, 1 + std::ssize(key.name()) / kBytesPerVisit));
    return absl::OkStatus();
  }

  absl::StatusOr<bool> HoldsTensors(const Node& node, size_t depth) {
    SK_RETURN_IF_ERROR(Visit(depth));
    if (IsAnyTensor(node)) return true;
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

  // If the node is a container whose items become separate leaves, walks the items and returns
  // true. Returns false if the node is to be kept as one plain value.
  absl::StatusOr<bool> Spread(const Node& node) {
    const Nodes pairs = PairsOf(node).value_or(Nodes());
    const bool is_map = !pairs.empty() && pickle::HasOrdinaryKeys(pairs);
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

  // Turns the `_metadata` of a state_dict into module notes. A submodule of version 1 needs none. A
  // module without an entry there has no version, and gets an empty map as its note.
  absl::Status AddVersions(const Node& state_dict) {
    const std::optional<Nodes> metadata = PairsOf(state_dict.Attribute("_metadata"));
    if (!metadata || !IsOrdinaryMap(state_dict)) return absl::OkStatus();
    absl::flat_hash_set<std::string_view> seen;
    const auto add = [&](std::string_view module, const Value& facts) -> absl::Status {
      SK_RETURN_IF_ERROR(Visit(0, 1 + std::ssize(module) / kBytesPerVisit));
      if (!facts.has_map() || !seen.insert(module).second) return absl::OkStatus();
      Note note{path_, std::string(kModuleTopic), facts.SerializeAsString()};
      if (!module.empty() && note.value == FirstVersion()) return absl::OkStatus();
      if (!module.empty()) note.path.emplace_back(std::string(module));
      SK_RETURN_IF_ERROR(VisitPath(note.path));
      tree.notes.push_back(std::move(note));
      return absl::OkStatus();
    };
    for (size_t i = 0; i < metadata->size(); i += 2) {
      SK_ASSIGN_OR_RETURN(const Value facts, ValueOf(*(*metadata)[i + 1], visits_, optional_));
      if ((*metadata)[i]->kind == NodeKind::kText)
        SK_RETURN_IF_ERROR(add((*metadata)[i]->text, facts));
    }
    Value nothing;
    nothing.mutable_map();
    const Nodes pairs = PairsOf(state_dict).value_or(Nodes());
    for (size_t i = 0; i < pairs.size(); i += 2) {
      for (const std::string_view module : ModulesAbove(pairs[i]->text))
        SK_RETURN_IF_ERROR(add(module, nothing));
    }
    return absl::OkStatus();
  }

  // The path of the node that is being walked. After an error, the path at which the walk failed.
  Path path_;
  pickle::Visits visits_;
  // The budget for the contents of unknown objects: see pickle::ValueOf.
  pickle::Visits optional_;
};

}  // namespace

void TorchLeaf::Hold(TorchTensor tensor) {
  kind = Kind::kTensor;
  dtype = tensor.elements.dtype;
  shape = tensor.elements.shape;
  parts = {{Box::Whole(shape), std::move(tensor)}};
}

void TorchLeaf::AddFlatParts(const TorchTensor& flat, Range held) {
  const Range elements{std::max<int64_t>(held.start, 0), std::min(held.stop, Volume(shape))};
  if (elements.size() <= 0) return;
  int64_t next = elements.start - held.start;
  for (Box& box : FlatRangeBoxes(Box::Whole(shape), elements)) {
    TorchTensor part = flat.Part({{next}, {box.Volume()}});
    part.elements.shape = box.shape;
    part.elements.strides = RowMajorStrides(box.shape);
    for (int64_t& stride : part.elements.strides) stride *= flat.elements.strides[0];
    next += box.Volume();
    parts.push_back({std::move(box), std::move(part)});
  }
}

absl::StatusOr<TorchTree> TreeOf(const pickle::Graph& graph, const Path& base) {
  Walker walker(base, MostVisits(graph));
  const absl::Status status = walker.Walk(*graph.root);
  if (status.ok()) return std::move(walker.tree);
  Path where = walker.path();
  if (where.size() > kMaxDepth) where.resize(4, 0);
  return where.empty() ? status : Within(Quoted(where), status);
}

std::string OpaqueValue(std::string_view description) {
  Value value;
  pickle::SetOpaque(description, value);
  return value.SerializeAsString();
}

}  // namespace shardkeep
