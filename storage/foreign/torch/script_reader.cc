#include "shardkeep/storage/foreign/torch/script_reader.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/foreign/torch/pickled_values.h"

namespace shardkeep {
namespace {

using pickle::Node;
using pickle::Nodes;

// The most bytes of source code that are searched for declarations, in all files together.
constexpr int64_t kMostSource = int64_t{256} << 20;

bool IsScriptObject(const Node& node) {
  return node.kind == Node::Kind::kCall && node.Name().starts_with("__torch__.");
}

// Returns an object's attribute names and values in turn.
const Nodes& AttributesOf(const Node& object) {
  static const auto& none = *new Nodes;
  return object.state != nullptr && object.state->kind == Node::Kind::kDict ? object.state->items
                                                                            : none;
}

// Tells which attributes are parameters or buffers. Only the source of a class says so, in lines
// such as `  __buffers__ = ["running_mean", ]`, which are searched as text.
class Declarations {
 public:
  Declarations(const TorchArchive& archive, ReadFile& file) : archive_(archive), file_(file) {}

  absl::StatusOr<bool> IsInStateDict(const Node& object, std::string_view attribute) {
    const std::string_view module = object.Name().substr(0, object.Name().rfind('.'));
    if (searched_.emplace(module).second) SK_RETURN_IF_ERROR(Search(module));
    const auto declared = declared_.find(std::pair(module, std::string(object.ShortName())));
    return declared != declared_.end() && declared->second.contains(std::string(attribute));
  }

 private:
  absl::Status Search(std::string_view module) {
    const std::string name =
        "code/" + absl::StrReplaceAll(std::string(module), {{".", "/"}}) + ".py";
    SK_ASSIGN_OR_RETURN(const std::string source, archive_.ReadMember(file_, name, bytes_left_));
    bytes_left_ -= std::ssize(source);
    absl::flat_hash_set<std::string>* names = nullptr;
    for (absl::string_view line : absl::StrSplit(source, '\n')) {
      if (absl::ConsumePrefix(&line, "class ")) {
        SK_RETURN_IF_ERROR(visits_.Add(0));
        names = &declared_[{module, std::string(line.substr(0, line.find_first_of("(:")))}];
      }
      if (names == nullptr || !(absl::StartsWith(line, "  __parameters__ = ") ||
                                absl::StartsWith(line, "  __buffers__ = "))) {
        continue;
      }
      bool is_quoted = false;
      for (const absl::string_view word : absl::StrSplit(line, '"')) {
        SK_RETURN_IF_ERROR(visits_.Add(0));
        if (std::exchange(is_quoted, !is_quoted)) names->emplace(std::string(word));
      }
    }
    return absl::OkStatus();
  }

  const TorchArchive& archive_;
  ReadFile& file_;
  int64_t bytes_left_ = kMostSource;
  pickle::Visits visits_{pickle::kMostNodes / 10};
  absl::flat_hash_set<std::string_view> searched_;
  // The parameters and buffers of each class, by the class's module and name.
  absl::flat_hash_map<std::pair<std::string_view, std::string>, absl::flat_hash_set<std::string>>
      declared_;
};

// Turns a tree of script objects into dicts with dotted keys, which are made of new nodes.
class ScriptFlattener {
 public:
  ScriptFlattener(pickle::Graph& graph, Declarations& declarations)
      : graph_(graph), declarations_(declarations), visits_{MostVisits(graph)} {}

  // `name` is the object's dotted name, which is empty for the root.
  absl::Status Add(const Node& object, const std::string& name, size_t depth) {
    const Nodes& attributes = AttributesOf(object);
    SK_RETURN_IF_ERROR(visits_.Add(depth, 1 + std::ssize(attributes)));
    // Every OutputArchive of LibTorch is an object of a class with this name.
    const bool is_from_cpp = object.ShortName() == "Module";
    if (is_from_cpp && object.Attribute("pytorch_version").text == "1.5.0") {
      return AddOptimizer(object, name);
    }
    // A class with __getstate__, such as the packed weights of a quantized layer, has any state.
    if (object.state != nullptr && object.state->kind != Node::Kind::kDict) {
      Put(state, name.empty() ? "state" : name, *object.state);
    }
    for (size_t i = 0; i < attributes.size(); i += 2) {
      const std::string_view own = attributes[i]->text;
      const Node& value = *attributes[i + 1];
      SK_RETURN_IF_ERROR(
          visits_.Add(depth, static_cast<int64_t>(name.size() + own.size() + object.Name().size()) /
                                 pickle::kBytesPerVisit));
      const std::string dotted = absl::StrCat(name, name.empty() ? "" : ".", std::string(own));
      if (IsScriptObject(value)) {
        SK_RETURN_IF_ERROR(Add(value, dotted, depth + 1));
      } else if (!value.is_none() && own != "training" && own != "_is_full_backward_hook") {
        SK_ASSIGN_OR_RETURN(const bool is_state,
                            is_from_cpp ? true : declarations_.IsInStateDict(object, own));
        Put(is_state ? state : others, dotted, value);
      }
    }
    return absl::OkStatus();
  }

  // The keys and values, in turn, of the state_dict and of the other attributes.
  Nodes state;
  Nodes others;

 private:
  void Put(Nodes& pairs, std::string key, const Node& value) {
    pairs.insert(pairs.end(), {&graph_.AddText(std::move(key)), &value});
  }

  absl::StatusOr<Nodes> CopyAttributes(const Node& object) {
    SK_RETURN_IF_ERROR(visits_.Add(0, 1 + std::ssize(AttributesOf(object))));
    return AttributesOf(object);
  }

  // LibTorch files a parameter's state under the address that the parameter had, and each group
  // lists its parameters' addresses in order. The addresses are replaced by positions.
  absl::Status AddOptimizer(const Node& optimizer, const std::string& name) {
    absl::flat_hash_map<std::string_view, const Node*> state_at;
    SK_ASSIGN_OR_RETURN(const Nodes states, CopyAttributes(optimizer.Attribute("state")));
    for (size_t i = 0; i < states.size(); i += 2) state_at[Address(*states[i])] = states[i + 1];
    Nodes numbered;
    Nodes groups;
    int64_t count = 0;
    SK_ASSIGN_OR_RETURN(const Nodes saved, CopyAttributes(optimizer.Attribute("param_groups")));
    for (size_t g = 1; g < saved.size(); g += 2) {
      if (!IsScriptObject(*saved[g])) continue;
      Nodes positions;
      SK_ASSIGN_OR_RETURN(const Nodes members, CopyAttributes(*saved[g]));
      for (size_t m = 1; m < members.size(); m += 2) {
        if (members[m]->kind != Node::Kind::kText) continue;
        positions.push_back(&graph_.AddInteger(count++));
        const auto own = state_at.find(Address(*members[m]));
        if (own == state_at.end()) continue;
        SK_ASSIGN_OR_RETURN(Nodes fields, CopyAttributes(*own->second));
        numbered.insert(numbered.end(), {positions.back(), &graph_.AddDict(std::move(fields))});
      }
      SK_ASSIGN_OR_RETURN(Nodes settings, CopyAttributes(saved[g]->Attribute("options")));
      Put(settings, "params", graph_.AddList(std::move(positions)));
      groups.push_back(&graph_.AddDict(std::move(settings)));
    }
    Nodes nested;
    Nodes& pairs = name.empty() ? state : nested;
    Put(pairs, "state", graph_.AddDict(std::move(numbered)));
    Put(pairs, "param_groups", graph_.AddList(std::move(groups)));
    if (!name.empty()) Put(state, name, graph_.AddDict(std::move(nested)));
    return absl::OkStatus();
  }

  // Returns an address as text. The length is limited, so that hashing takes a fixed time.
  static std::string_view Address(const Node& node) { return node.text.substr(0, 32); }

  pickle::Graph& graph_;
  Declarations& declarations_;
  pickle::Visits visits_;
};

// Returns the tensors that tracing or freezing has moved into the code, under the code's names for
// them: c0, c1 and so on.
absl::StatusOr<std::vector<TorchLeaf>> ConstantsOf(const TorchArchive& archive, ReadFile& file) {
  SK_ASSIGN_OR_RETURN(std::string bytes,
                      archive.ReadMember(file, kScriptConstants, pickle::kLargestPickle));
  SK_ASSIGN_OR_RETURN(pickle::Graph graph, pickle::ParseWhole(std::move(bytes)));
  Nodes pairs;
  for (const Node* constant : graph.root->items) {
    pairs.insert(pairs.end(), {&graph.AddText(absl::StrCat("c", pairs.size() / 2)), constant});
  }
  if (pairs.empty()) return std::vector<TorchLeaf>();
  graph.root = &graph.AddDict(std::move(pairs));
  SK_ASSIGN_OR_RETURN(TorchTree tree, TreeOf(graph, {kScriptPart, "constants"}));
  for (TorchLeaf& leaf : tree.leaves) {
    for (TorchLeaf::Part& part : leaf.parts) part.tensor.is_constant = true;
  }
  return std::move(tree.leaves);
}

}  // namespace

absl::StatusOr<TorchTree> ScriptTreeOf(const TorchArchive& archive, ReadFile& file,
                                       pickle::Graph& graph, const Path& base) {
  if (!IsScriptObject(*graph.root)) return absl::DataLossError("it holds no TorchScript module");
  Declarations declarations(archive, file);
  ScriptFlattener flat(graph, declarations);
  SK_RETURN_IF_ERROR(flat.Add(*graph.root, "", 0));
  if (base.empty() && !flat.others.empty()) {
    const Node& others = graph.AddDict({&graph.AddText("attributes"), &graph.AddDict(flat.others)});
    flat.state.insert(flat.state.end(), {&graph.AddText(kScriptPart), &others});
  }
  graph.root = &graph.AddDict(std::move(flat.state));
  SK_ASSIGN_OR_RETURN(TorchTree tree, TreeOf(graph, base));
  if (!base.empty()) return tree;
  SK_ASSIGN_OR_RETURN(std::vector<TorchLeaf> constants, ConstantsOf(archive, file));
  std::ranges::move(constants, std::back_inserter(tree.leaves));
  return tree;
}

}  // namespace shardkeep
