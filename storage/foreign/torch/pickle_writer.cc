#include "shardkeep/storage/foreign/torch/pickle_writer.h"

#include <algorithm>
#include <bit>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/torch/archive.h"

namespace shardkeep {
namespace {

// The most bytes of an integer under the opcode LONG1. weights_only refuses the opcode for longer
// ones.
constexpr size_t kLongestLong1 = 255;

template <typename Number>
void AppendRaw(Number number, std::string& out) {
  out.append(reinterpret_cast<const char*>(&number), sizeof number);
}

// Returns a decimal integer in little-endian two's complement. Returns an empty string if it is too
// long, or is no number.
std::string BinaryOf(std::string_view digits) {
  const bool negative = digits.starts_with('-');
  std::string bytes(1, '\0');
  for (const char digit : digits.substr(negative ? 1 : 0)) {
    if (!absl::ascii_isdigit(digit)) return "";
    int carry = digit - '0';
    for (char& byte : bytes) {
      carry += 10 * static_cast<uint8_t>(byte);
      byte = static_cast<char>(carry);
      carry >>= 8;
    }
    // The last byte is kept free for the sign.
    if (bytes.back() != 0) bytes += '\0';
    if (bytes.size() > kLongestLong1) return "";
  }
  int carry = 1;
  for (size_t i = 0; negative && i < bytes.size(); ++i) {
    carry += static_cast<uint8_t>(~bytes[i]);
    bytes[i] = static_cast<char>(carry);
    carry >>= 8;
  }
  return bytes;
}

}  // namespace

const proto::Value* PlainStandIn(const proto::Value::Sequence& parts) {
  // For each type, the position of the part that stands in for the value.
  static constexpr std::pair<std::string_view, int> kPlaces[] = {
      {"BytesIO", 1},   {"Decimal", 1},  {"Namespace", 1},       {"OmegaConf", 1},
      {"Path", 1},      {"PurePath", 1}, {"SimpleNamespace", 1}, {"UUID", 1},
      {"dataclass", 2}, {"date", 1},     {"deque", 1},           {"enum", 3},
      {"subclass", 2}};
  const std::string_view type = parts.items(0).text();
  const auto* place = std::ranges::find(kPlaces, type, &std::pair<std::string_view, int>::first);
  if (place == std::end(kPlaces) || place->second >= parts.items_size()) return nullptr;
  const bool has_attributes =
      type == "subclass" && parts.items_size() > 3 && parts.items(3).map().items_size() > 0;
  return has_attributes ? nullptr : &parts.items(place->second);
}

void PickleWriter::Integer(int64_t number) {
  if (std::in_range<uint8_t>(number)) {
    AppendRaw(static_cast<uint8_t>(number), bytes_ += 'K');
  } else if (std::in_range<int32_t>(number)) {
    AppendRaw(static_cast<int32_t>(number), bytes_ += 'J');
  } else {
    AppendRaw(number, bytes_ += "\x8a\x08");
  }
}

void PickleWriter::BigInteger(const std::string& digits) {
  const std::string binary = BinaryOf(digits);
  changed_ |= binary.empty();
  if (binary.empty()) return Text(digits);
  AppendRaw(static_cast<uint8_t>(binary.size()), bytes_ += '\x8a');
  bytes_ += binary;
}

void PickleWriter::Real(double number) {
  AppendRaw(__builtin_bswap64(std::bit_cast<uint64_t>(number)), bytes_ += 'G');
}

void PickleWriter::Text(std::string_view text) {
  if (!IsUtf8(text)) {
    changed_ = true;
    return Bytes(text);
  }
  AppendRaw(static_cast<uint32_t>(text.size()), bytes_ += 'X');
  bytes_ += text;
}

// Protocol 2 has no opcode for bytes, so they are written as Latin-1 text that is encoded on load.
void PickleWriter::Bytes(std::string_view data) {
  std::string text;
  for (const char byte : data) {
    const auto code = static_cast<uint8_t>(byte);
    if (code >= 0x80) text += static_cast<char>(0xc0 | code >> 6);
    text += code >= 0x80 ? static_cast<char>(code & 0xbf) : byte;
  }
  Call("_codecs.encode", [&] {
    Text(text);
    Text("latin1");
  });
}

void PickleWriter::Integers(const Dims& numbers) {
  Tuple([&] {
    for (const int64_t number : numbers) Integer(number);
  });
}

void PickleWriter::Size(const Dims& shape) {
  Call("torch.Size", [&] { Integers(shape); });
}

void PickleWriter::Tuple(Body items) {
  bytes_ += '(';
  items();
  bytes_ += 't';
}

void PickleWriter::List(Body items) {
  bytes_ += "](";
  items();
  bytes_ += 'e';
}

void PickleWriter::Dict(Body items) {
  bytes_ += "}(";
  items();
  bytes_ += 'u';
}

void PickleWriter::OrderedDict(Body items) {
  Call("collections.OrderedDict", [] {});
  bytes_ += '(';
  items();
  bytes_ += 'u';
}

void PickleWriter::StateDict(Body items, Body metadata) {
  OrderedDict(items);
  Dict([&] {
    Text("_metadata");
    OrderedDict(metadata);
  });
  bytes_ += 'b';
}

void PickleWriter::Global(const std::string& name) {
  const auto [known, added] = globals_.try_emplace(name, globals_.size());
  if (added) {
    const size_t dot = name.rfind('.');
    absl::StrAppend(&bytes_, "c", name.substr(0, dot), "\n", name.substr(dot + 1), "\n");
  }
  AppendRaw(known->second, bytes_ += added ? 'r' : 'j');
}

void PickleWriter::Call(const std::string& function, Body arguments) {
  Global(function);
  Tuple(arguments);
  bytes_ += 'R';
}

void PickleWriter::Object(const std::string& type, Body state) {
  Global(type);
  bytes_ += ")\x81";
  state();
  bytes_ += 'b';
}

void PickleWriter::Tensor(DType dtype, const Dims& shape, const std::string& storage) {
  const std::string type(StorageClassOf(dtype));
  Call(type.empty() ? "torch._utils._rebuild_tensor_v3" : "torch._utils._rebuild_tensor_v2", [&] {
    Tuple([&] {
      Text("storage");
      Global(type.empty() ? "torch.storage.UntypedStorage" : "torch." + type);
      Text(storage);
      Text("cpu");
      Integer(Volume(shape) * (type.empty() ? SizeOf(dtype) : 1));
    });
    bytes_ += 'Q';
    Integer(0);
    Integers(shape);
    Integers(RowMajorStrides(shape));
    Bool(false);
    Call("collections.OrderedDict", [] {});
    if (type.empty()) Global("torch." + ToString(dtype));
  });
}

void PickleWriter::Values(const proto::Value::Sequence& items, int first) {
  for (int i = first; i < items.items_size(); ++i) Value(items.items(i));
}

void PickleWriter::Value(const proto::Value& value) {
  switch (value.kind_case()) {
    case proto::Value::KIND_NOT_SET:
      return None();
    case proto::Value::kBoolean:
      return Bool(value.boolean());
    case proto::Value::kInteger:
      return Integer(value.integer());
    case proto::Value::kBigInteger:
      return BigInteger(value.big_integer());
    case proto::Value::kReal:
      return Real(value.real());
    case proto::Value::kText:
      return Text(value.text());
    case proto::Value::kData:
      return Bytes(value.data());
    case proto::Value::kList:
      return List([&] { Values(value.list()); });
    case proto::Value::kTuple:
      return Tuple([&] { Values(value.tuple()); });
    case proto::Value::kMap:
      return Dict([&] { Values(value.map()); });
    case proto::Value::kTyped:
      if (value.typed().items_size() > 1 && Typed(value.typed())) return;
      changed_ = true;
      return Tuple([&] { Values(value.typed()); });
  }
}

void PickleWriter::Pairs(const proto::Value& list) {
  Dict([&] {
    for (const proto::Value& pair : list.list().items()) {
      if (pair.tuple().items_size() == 2) Values(pair.tuple());
    }
  });
}

// No name from the checkpoint becomes a global unless it is known to be harmless.
bool PickleWriter::Typed(const proto::Value::Sequence& parts) {
  const std::string& type = parts.items(0).text();
  const proto::Value& first = parts.items(1);
  const auto construct = [&](const std::string& name) { Call(name, [&] { Values(parts, 1); }); };
  if (type == "set" || type == "complex" || (type == "bytearray" && first.has_data())) {
    construct("builtins." + type);
  } else if (type == "torch.Size" || type == "torch.device") {
    construct(type);
  } else if (type == "torch.dtype" && DTypeNamed(first.text())) {
    Global("torch." + first.text());
  } else if (type == "OrderedDict" || type == "Counter") {
    Call("collections." + type, [&] { Pairs(first); });
  } else if (type == "dict" || type == "defaultdict") {
    changed_ |= type != "dict";
    Pairs(parts.items(parts.items_size() - 1));
  } else if (type.starts_with("numpy.")) {
    return NumPy(parts);
  } else {
    changed_ = true;
    return Simplified(parts);
  }
  return true;
}

bool PickleWriter::Simplified(const proto::Value::Sequence& parts) {
  const std::string& type = parts.items(0).text();
  const proto::Value& last = parts.items(parts.items_size() - 1);
  if (const proto::Value* plain = PlainStandIn(parts)) {
    Value(*plain);
  } else if (type == "frozenset") {
    Tuple([&] { Values(last.list()); });
  } else if (type == "namedtuple") {
    Tuple([&] {
      for (int i = 1; i < last.map().items_size(); i += 2) Value(last.map().items(i));
    });
  } else if ((type == "datetime" || type == "time") && parts.items_size() == 4) {
    Text(parts.items(1).text() + (last.has_text() ? "[" + last.text() + "]" : ""));
  } else {
    return false;
  }
  return true;
}

// The parts after the type's name are NumPy's dtype string, such as "<f4", the shape, and the
// elements.
bool PickleWriter::NumPy(const proto::Value::Sequence& parts) {
  const std::string& type = parts.items(1).text();
  if (parts.items_size() != 4 || type.size() != 3 || type[0] == '>') return false;
  const size_t size = type[2] - '0';
  const bool is_integer = (type[1] == 'i' || type[1] == 'u' || type[1] == 'b') && size <= 8;
  if (!(is_integer || (type[1] == 'f' && (size == 4 || size == 8))) || size == 0) return false;
  Dims shape;
  for (const proto::Value& extent : parts.items(2).tuple().items())
    shape.push_back(extent.integer());
  std::string_view data = parts.items(3).data();
  if (!CheckShape(shape).ok() || data.empty() || Volume(shape) * size != data.size()) return false;
  changed_ = true;
  Numbers(type[1], size, std::move(shape), data);
  return true;
}

void PickleWriter::Numbers(char kind, size_t size, Dims shape, std::string_view& data) {
  if (!shape.empty()) {
    const int64_t count = shape[0];
    shape.erase(shape.begin());
    return List([&] {
      for (int64_t i = 0; i < count; ++i) Numbers(kind, size, shape, data);
    });
  }
  uint64_t bits = 0;
  data.remove_prefix(data.copy(reinterpret_cast<char*>(&bits), size));
  const size_t spare = 64 - 8 * size;
  if (kind == 'b') return Bool(bits != 0);
  if (kind == 'i') return Integer(static_cast<int64_t>(bits << spare) >> spare);
  if (kind == 'u') return BigInteger(absl::StrCat(bits));
  Real(size == 8 ? std::bit_cast<double>(bits) : std::bit_cast<float>(static_cast<uint32_t>(bits)));
}

}  // namespace shardkeep
