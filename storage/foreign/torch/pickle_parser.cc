#include "shardkeep/storage/foreign/torch/pickle_parser.h"

#include <bit>
#include <charconv>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"

namespace shardkeep::pickle {
namespace {

using NodeKind = Node::Kind;

// The most bytes of one integer. Converting it to decimal takes time quadratic in its length.
constexpr size_t kLongestInteger = 1024;
constexpr size_t kLongestLine = 4096;

const Node& Nothing() {
  static const Node& nothing = *new Node;
  return nothing;
}

// Returns the decimal digits, with the sign, of a little-endian integer in two's complement.
std::string DecimalOf(std::string_view bytes) {
  std::vector<uint8_t> magnitude(bytes.begin(), bytes.end());
  const bool negative = magnitude.back() >= 0x80;
  int carry = 1;
  for (size_t i = 0; negative && i < magnitude.size(); ++i) {
    carry += 0xff - magnitude[i];
    magnitude[i] = static_cast<uint8_t>(carry);
    carry >>= 8;
  }
  std::string digits;
  while (!magnitude.empty()) {
    int rest = 0;
    for (size_t i = magnitude.size(); i-- > 0; rest %= 10) {
      rest = rest * 256 + magnitude[i];
      magnitude[i] = static_cast<uint8_t>(rest / 10);
    }
    digits += static_cast<char>('0' + rest);
    while (!magnitude.empty() && magnitude.back() == 0) magnitude.pop_back();
  }
  if (negative) digits += '-';
  return {digits.rbegin(), digits.rend()};
}

// The pickle stack machine, which builds nodes in place of objects. It keeps the first failure, and
// its helpers go on harmlessly until the current opcode ends.
class Machine {
 public:
  Machine(Graph& graph, size_t start) : graph_(graph), rest_(*graph.bytes) { Take(start); }

  absl::Status Run() {
    while (failure_.ok() && graph_.root == nullptr) Step(static_cast<uint8_t>(Unsigned(1)));
    graph_.stop = graph_.bytes->size() - rest_.size();
    return failure_;
  }

 private:
  void Fail(const std::string& reason) {
    failure_.Update(absl::DataLossError(absl::StrCat("its pickle ", reason, ", before byte ",
                                                     graph_.bytes->size() - rest_.size())));
  }

  std::string_view Take(uint64_t size) {
    if (size > rest_.size()) {
      failure_.Update(absl::OutOfRangeError("its pickle ends too soon"));
      size = 0;
    }
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  uint64_t Unsigned(size_t size) {
    uint64_t number = 0;
    Take(size).copy(reinterpret_cast<char*>(&number), size);
    return number;
  }

  std::string_view Line() {
    const size_t end = rest_.substr(0, kLongestLine).find('\n');
    if (end == std::string_view::npos && rest_.size() >= kLongestLine) Fail("has an endless line");
    const std::string_view line = Take(end);
    Take(1);
    return line;
  }

  Node& Push(NodeKind kind, std::string_view text = {}) {
    if (std::ssize(*graph_.nodes) >= kMostNodes)
      Fail(absl::StrCat("has over ", kMostNodes, " objects"));
    Node& node = graph_.nodes->emplace_back();
    node.kind = kind;
    node.text = text;
    stack_.push_back(&node);
    return node;
  }

  // Pushes a node whose text is not in the pickle's bytes, and so must be kept by the graph.
  void PushKept(NodeKind kind, std::string text) {
    kept_ += std::ssize(text);
    if (kept_ > kLargestPickle) Fail("has too much text");
    Push(kind, graph_.texts->emplace_back(std::move(text)));
  }

  Node& Top() {
    if (stack_.size() <= (marks_.empty() ? 0 : marks_.back())) {
      Fail("takes from an empty stack");
      return Push(NodeKind::kNone);
    }
    return *stack_.back();
  }

  Node& Pop() {
    Node& node = Top();
    stack_.pop_back();
    return node;
  }

  std::vector<const Node*> PopSome(size_t count) {
    std::vector<const Node*> items(count);
    while (count > 0) items[--count] = &Pop();
    return items;
  }

  std::vector<const Node*> PopToMark() {
    if (marks_.empty()) Fail("lacks a mark");
    if (marks_.empty()) return {};
    std::vector<const Node*> items = PopSome(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  void Collect(NodeKind kind, std::vector<const Node*> items) {
    if (kind == NodeKind::kDict && items.size() % 2 != 0) Fail("has a key without a value");
    Push(kind).items = std::move(items);
  }

  // Adds `items` to the top of the stack, which must be a container of this kind or an object.
  void Extend(NodeKind kind, const std::vector<const Node*>& items) {
    Node& target = Top();
    const bool pairs = kind == NodeKind::kDict;
    if (target.kind == NodeKind::kCall && target.items.empty()) target.has_pairs = pairs;
    if (target.kind == NodeKind::kCall ? target.has_pairs != pairs : target.kind != kind) {
      Fail("adds to what is no container");
    }
    if (pairs && items.size() % 2 != 0) Fail("has a key without a value");
    target.items.insert(target.items.end(), items.begin(), items.end());
  }

  void Call(const Node& callee, const Node& arguments) {
    // LibTorch wraps a list or a dict in a call such as build_intlist, which only tells TorchScript
    // the type of the items.
    const NodeKind wrapped = arguments[0].kind;
    if (callee.kind == NodeKind::kGlobal && callee.text.starts_with("torch.jit._pickle.") &&
        (wrapped == NodeKind::kList || wrapped == NodeKind::kDict)) {
      return stack_.push_back(const_cast<Node*>(&arguments[0]));
    }
    Node& call = Push(NodeKind::kCall);
    call.callee = &callee;
    call.arguments = &arguments;
  }

  void BinaryInteger(std::string_view bytes) {
    if (bytes.size() > kLongestInteger) return Fail("has an integer of over 8,192 bits");
    int64_t number = !bytes.empty() && static_cast<int8_t>(bytes.back()) < 0 ? -1 : 0;
    if (bytes.size() > sizeof number) return TextInteger(DecimalOf(bytes));
    bytes.copy(reinterpret_cast<char*>(&number), bytes.size());
    Push(NodeKind::kInteger).number = number;
  }

  void TextInteger(std::string_view digits) {
    if (digits.ends_with('L')) digits.remove_suffix(1);
    int64_t number = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
    if (end != digits.end() || digits.empty()) return Fail("has an integer that is none");
    if (error != std::errc()) return PushKept(NodeKind::kBigInteger, std::string(digits));
    Push(digits == "00" || digits == "01" ? NodeKind::kBool : NodeKind::kInteger).number = number;
  }

  void Global(std::string_view module, std::string_view name) {
    if (module.size() + name.size() > kLongestLine) return Fail("has an endless name");
    // Protocol 2 writes the names of Python 2.
    if (module == "__builtin__") module = "builtins";
    PushKept(NodeKind::kGlobal, std::string(module) + "." + std::string(name));
  }

  void Recall(uint64_t key) {
    const auto found = memo_.find(key);
    if (found == memo_.end()) return Fail("recalls what it has not remembered");
    stack_.push_back(found->second);
  }

  void Remember(uint64_t key) {
    if (std::ssize(memo_) >= kMostNodes) return Fail("remembers too much");
    memo_[key] = &Top();
  }

  // Runs one opcode. It knows those of protocols 1 to 5, as Python's pickletools lists them, except
  // for those that need the extension registry or out-of-band buffers.
  void Step(uint8_t opcode) {
    // clang-format off
    switch (opcode) {
      case 0x80: if (Unsigned(1) > 5) Fail("is of a protocol after 5"); break;
      case 0x95: Take(8); break;
      case '.': graph_.root = &Pop(); break;
      case '(': marks_.push_back(stack_.size()); break;
      case '0': Pop(); break;
      case '1': PopToMark(); break;
      case '2': stack_.push_back(&Top()); break;

      case 'N': Push(NodeKind::kNone); break;
      case 0x88: Push(NodeKind::kBool).number = 1; break;
      case 0x89: Push(NodeKind::kBool); break;
      case 'K': Push(NodeKind::kInteger).number = static_cast<int64_t>(Unsigned(1)); break;
      case 'M': Push(NodeKind::kInteger).number = static_cast<int64_t>(Unsigned(2)); break;
      case 'J': BinaryInteger(Take(4)); break;
      case 0x8a: BinaryInteger(Take(Unsigned(1))); break;
      case 0x8b: BinaryInteger(Take(Unsigned(4))); break;
      case 'I': case 'L': TextInteger(Line()); break;
      case 'G': Push(NodeKind::kReal).real = std::bit_cast<double>(__builtin_bswap64(Unsigned(8))); break;

      case 0x8c: case 'U': Push(NodeKind::kText, Take(Unsigned(1))); break;
      case 'X': case 'T': Push(NodeKind::kText, Take(Unsigned(4))); break;
      case 0x8d: Push(NodeKind::kText, Take(Unsigned(8))); break;
      case 'C': Push(NodeKind::kBytes, Take(Unsigned(1))); break;
      case 'B': Push(NodeKind::kBytes, Take(Unsigned(4))); break;
      case 0x8e: case 0x96: Push(NodeKind::kBytes, Take(Unsigned(8))); break;

      case ']': Push(NodeKind::kList); break;
      case '}': Push(NodeKind::kDict); break;
      case 0x8f: Push(NodeKind::kSet); break;
      case ')': Push(NodeKind::kTuple); break;
      case 0x85: case 0x86: case 0x87: Collect(NodeKind::kTuple, PopSome(opcode - 0x84)); break;
      case 't': Collect(NodeKind::kTuple, PopToMark()); break;
      case 'l': Collect(NodeKind::kList, PopToMark()); break;
      case 'd': Collect(NodeKind::kDict, PopToMark()); break;
      case 0x91: Collect(NodeKind::kFrozenSet, PopToMark()); break;
      case 'a': Extend(NodeKind::kList, PopSome(1)); break;
      case 'e': Extend(NodeKind::kList, PopToMark()); break;
      case 's': Extend(NodeKind::kDict, PopSome(2)); break;
      case 'u': Extend(NodeKind::kDict, PopToMark()); break;
      case 0x90: Extend(NodeKind::kSet, PopToMark()); break;

      case 'q': Remember(Unsigned(1)); break;
      case 'r': Remember(Unsigned(4)); break;
      case 0x94: Remember(memo_.size()); break;
      case 'h': Recall(Unsigned(1)); break;
      case 'j': Recall(Unsigned(4)); break;
      default: StepOnObjects(opcode);
    }
    // clang-format on
    if (std::ssize(stack_) + std::ssize(marks_) > kMostNodes) Fail("has too deep a stack");
  }

  void StepOnObjects(uint8_t opcode) {
    if (opcode == 'c') {
      const std::string_view module = Line();
      Global(module, Line());
    } else if (opcode == 0x93) {
      const auto names = PopSome(2);
      Global(names[0]->text, names[1]->text);
    } else if (opcode == 'R' || opcode == 0x81 || opcode == 0x92) {
      const auto parts = PopSome(opcode == 0x92 ? 3 : 2);
      Call(*parts[0], *parts[1]);
      if (opcode == 0x92) Top().has_keywords = !parts[2]->items.empty();
    } else if (opcode == 'b') {
      const Node& state = Pop();
      Top().state = &state;
    } else if (opcode == 'Q') {
      const Node& id = Pop();
      Push(NodeKind::kPersistent).arguments = &id;
    } else {
      Fail(absl::StrCat("has the unknown opcode ", opcode));
    }
  }

  Graph& graph_;
  std::string_view rest_;
  std::vector<Node*> stack_;
  std::vector<size_t> marks_;
  absl::flat_hash_map<uint64_t, Node*> memo_;
  int64_t kept_ = 0;
  absl::Status failure_;
};

}  // namespace

const Node& Node::operator[](size_t i) const {
  return is_sequence() && i < items.size() ? *items[i] : Nothing();
}

const Node& Node::Argument(size_t i) const {
  return arguments == nullptr ? Nothing() : (*arguments)[i];
}

const Node& Node::Entry(std::string_view key) const {
  for (size_t i = 0; (kind == NodeKind::kDict || has_pairs) && i < items.size(); i += 2) {
    if (items[i]->kind == NodeKind::kText && items[i]->text == key) return *items[i + 1];
  }
  return Nothing();
}

const Node& Node::Attribute(std::string_view name) const {
  if (state == nullptr) return Nothing();
  if (state->kind != NodeKind::kTuple) return state->Entry(name);
  const Node& in_dict = (*state)[0].Entry(name);
  return in_dict.is_none() ? (*state)[1].Entry(name) : in_dict;
}

std::string_view Node::Name() const {
  const Node& global = kind == NodeKind::kCall ? *callee : *this;
  return global.kind == NodeKind::kGlobal ? global.text : std::string_view();
}

std::string_view Node::ShortName() const { return Name().substr(Name().rfind('.') + 1); }

absl::StatusOr<int64_t> Node::Count(const char* what) const {
  if (kind == NodeKind::kInteger && number >= 0) return number;
  return absl::DataLossError(absl::StrCat(what, " is no count"));
}

absl::StatusOr<Dims> Node::Counts(const char* what) const {
  const Node& list = Name() == "torch.Size" ? Argument(0) : *this;
  if (!list.is_sequence() || list.items.size() > kMaxDims) {
    return absl::DataLossError(absl::StrCat(what, " is no list of counts"));
  }
  Dims counts;
  for (const Node* item : list.items) {
    SK_ASSIGN_OR_RETURN(counts.emplace_back(), item->Count(what));
  }
  return counts;
}

absl::StatusOr<Graph> Graph::Parse(std::shared_ptr<const std::string> bytes, size_t start) {
  Graph graph{.bytes = std::move(bytes)};
  SK_RETURN_IF_ERROR(Machine(graph, start).Run());
  return graph;
}

// NOLINTBEGIN(readability-make-member-function-const): the graph owns what its pointers lead to.
const Node& Graph::AddText(std::string text) {
  Node& node = nodes->emplace_back();
  node.kind = NodeKind::kText;
  node.text = texts->emplace_back(std::move(text));
  return node;
}

const Node& Graph::AddInteger(int64_t number) {
  Node& node = nodes->emplace_back();
  node.kind = NodeKind::kInteger;
  node.number = number;
  return node;
}

const Node& Graph::AddList(std::vector<const Node*> items) {
  Node& node = nodes->emplace_back();
  node.kind = NodeKind::kList;
  node.items = std::move(items);
  return node;
}

const Node& Graph::AddDict(std::vector<const Node*> pairs) {
  Node& node = nodes->emplace_back();
  node.kind = NodeKind::kDict;
  node.items = std::move(pairs);
  return node;
}
// NOLINTEND(readability-make-member-function-const)

absl::StatusOr<Graph> ParseWhole(std::string bytes) {
  absl::StatusOr<Graph> graph = Graph::Parse(std::make_shared<std::string>(std::move(bytes)));
  if (!graph.ok()) return AsDamage(graph.status());
  return graph;
}

}  // namespace shardkeep::pickle
