#include "shardkeep/dcp/state/value_codec.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/proto/value.pb.h"

namespace shardkeep {
namespace {

using proto::Value;

// The most bytes of one encoded value, well within the 2 GiB that protobuf parses.
constexpr size_t kLargestValue = size_t{1} << 30;

bool IsDecimal(std::string_view digits) {
  if (digits.starts_with('-')) digits.remove_prefix(1);
  return !digits.empty() &&
         std::ranges::all_of(digits, [](char c) { return absl::ascii_isdigit(c); });
}

absl::Status ToProto(const State& value, size_t depth, Value& out) {
  if (depth > kMaxDepth) {
    return absl::InvalidArgumentError(absl::StrCat("it is nested more than ", kMaxDepth, " deep"));
  }
  if (const auto* flag = value.As<bool>()) out.set_boolean(*flag);
  if (const auto* integer = value.As<int64_t>()) out.set_integer(*integer);
  if (const auto* real = value.As<double>()) out.set_real(*real);
  if (const auto* text = value.As<std::string>()) out.set_text(*text);
  if (const auto* bytes = value.As<Bytes>()) out.mutable_data()->assign(bytes->view());
  if (const auto* big = value.As<BigInt>()) {
    if (!IsDecimal(big->digits)) {
      return absl::InvalidArgumentError(Quoted(big->digits) + " is not a decimal integer");
    }
    out.set_big_integer(big->digits);
  }
  if (const std::vector<State>* items = value.items()) {
    Value::Sequence& list =
        value.As<List>() != nullptr ? *out.mutable_list() : *out.mutable_tuple();
    for (const State& item : *items)
      SK_RETURN_IF_ERROR(ToProto(item, depth + 1, *list.add_items()));
  }
  if (const auto* typed = value.As<Typed>()) {
    if (!value.is_plain()) return absl::InvalidArgumentError("a Typed must hold plain values");
    Value::Sequence& parts = *out.mutable_typed();
    parts.add_items()->set_text(typed->type);
    for (const State& part : typed->parts)
      SK_RETURN_IF_ERROR(ToProto(part, depth + 1, *parts.add_items()));
  }
  if (const auto* map = value.As<Map>()) {
    Value::Sequence& pairs = *out.mutable_map();
    for (const auto& [key, item] : *map) {
      if (key.kind() == Key::Kind::kName) {
        pairs.add_items()->set_text(key.name());
      } else {
        pairs.add_items()->set_integer(key.number());
      }
      SK_RETURN_IF_ERROR(ToProto(item, depth + 1, *pairs.add_items()));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckValueSize(size_t size) {
  if (size <= kLargestValue) return absl::OkStatus();
  return absl::InvalidArgumentError("a plain value may take at most 1 GiB. Use a tensor");
}

bool HasLargeBytes(const State& value) {
  if (const auto* bytes = value.As<Bytes>()) return bytes->view().size() >= kLargeBytes;
  if (const auto* items = value.items()) return std::ranges::any_of(*items, HasLargeBytes);
  if (const auto* typed = value.As<Typed>())
    return std::ranges::any_of(typed->parts, HasLargeBytes);
  const auto* map = value.As<Map>();
  return map != nullptr && std::ranges::any_of(*map, HasLargeBytes, &Map::Item::value);
}

// Encodes `value`. Protobuf would copy large Bytes twice, so the messages around them are framed
// here, as protobuf would frame them. Everything else goes to ToProto, including invalid values,
// for which ToProto has the errors.
absl::StatusOr<EncodedValue> EncodeAtDepth(const State& value, size_t depth) {
  if (depth > kMaxDepth || !HasLargeBytes(value) || !value.is_plain()) {
    Value message;
    SK_RETURN_IF_ERROR(ToProto(value, depth, message));
    SK_RETURN_IF_ERROR(CheckValueSize(message.ByteSizeLong()));
    return EncodedValue(message.SerializeAsString());
  }
  EncodedValue sequence;
  const auto add = [&](const State& member) -> absl::Status {
    SK_ASSIGN_OR_RETURN(const EncodedValue inner, EncodeAtDepth(member, depth + 1));
    sequence.AddField(Value::Sequence::kItemsFieldNumber, inner);
    return absl::OkStatus();
  };
  EncodedValue encoded;
  if (const auto* bytes = value.As<Bytes>()) encoded.AddField(Value::kDataFieldNumber, *bytes);
  if (const std::vector<State>* items = value.items()) {
    for (const State& item : *items) SK_RETURN_IF_ERROR(add(item));
    const bool is_list = value.As<List>() != nullptr;
    encoded.AddField(is_list ? Value::kListFieldNumber : Value::kTupleFieldNumber, sequence);
  }
  if (const auto* typed = value.As<Typed>()) {
    SK_RETURN_IF_ERROR(add(State(typed->type)));
    for (const State& part : typed->parts) SK_RETURN_IF_ERROR(add(part));
    encoded.AddField(Value::kTypedFieldNumber, sequence);
  }
  if (const auto* map = value.As<Map>()) {
    for (const auto& [key, item] : *map) {
      const bool named = key.kind() == Key::Kind::kName;
      SK_RETURN_IF_ERROR(add(named ? State(key.name()) : State(key.number())));
      SK_RETURN_IF_ERROR(add(item));
    }
    encoded.AddField(Value::kMapFieldNumber, sequence);
  }
  SK_RETURN_IF_ERROR(CheckValueSize(static_cast<size_t>(encoded.size())));
  return encoded;
}

// Converts a message to a State, moving the text and the bytes out of the message.
absl::StatusOr<State> FromProto(Value& in);

template <typename T>
absl::StatusOr<State> SequenceFromProto(Value::Sequence& in) {
  T sequence;
  sequence.items.reserve(in.items_size());
  for (Value& item : *in.mutable_items()) {
    SK_ASSIGN_OR_RETURN(sequence.items.emplace_back(), FromProto(item));
  }
  return State(std::move(sequence));
}

absl::StatusOr<State> MapFromProto(Value::Sequence& in) {
  Map map;
  for (int i = 0; i + 1 < in.items_size(); i += 2) {
    const Value& key = in.items(i);
    if (key.kind_case() != Value::kText && key.kind_case() != Value::kInteger) break;
    SK_ASSIGN_OR_RETURN(map[key.kind_case() == Value::kText ? Key(key.text()) : Key(key.integer())],
                        FromProto(*in.mutable_items(i + 1)));
  }
  if (std::cmp_not_equal(2 * map.size(), in.items_size())) {
    return absl::DataLossError("a map has invalid keys");
  }
  return State(std::move(map));
}

absl::StatusOr<State> TypedFromProto(Value::Sequence& in) {
  if (in.items_size() == 0 || in.items(0).kind_case() != Value::kText) {
    return absl::DataLossError("a typed value has no type");
  }
  Typed typed{in.items(0).text()};
  for (int i = 1; i < in.items_size(); ++i) {
    SK_ASSIGN_OR_RETURN(typed.parts.emplace_back(), FromProto(*in.mutable_items(i)));
  }
  return State(std::move(typed));
}

absl::StatusOr<State> FromProto(Value& in) {
  switch (in.kind_case()) {
    case Value::kBoolean:
      return State(in.boolean());
    case Value::kInteger:
      return State(in.integer());
    case Value::kBigInteger:
      if (!IsDecimal(in.big_integer())) return absl::DataLossError("an integer is not decimal");
      return State(BigInt{in.big_integer()});
    case Value::kReal:
      return State(in.real());
    case Value::kText:
      return State(std::move(*in.mutable_text()));
    case Value::kData:
      return State(Bytes{std::move(*in.mutable_data())});
    case Value::kList:
      return SequenceFromProto<List>(*in.mutable_list());
    case Value::kTuple:
      return SequenceFromProto<Tuple>(*in.mutable_tuple());
    case Value::kMap:
      return MapFromProto(*in.mutable_map());
    case Value::kTyped:
      return TypedFromProto(*in.mutable_typed());
    case Value::KIND_NOT_SET:
      break;
  }
  if (in.ByteSizeLong() != 0) return absl::DataLossError("a value is of an unknown kind");
  return State();
}

}  // namespace

void EncodedValue::CopyTo(Range range, std::byte* out) const {
  auto next = std::ranges::partition_point(outside_, [&](const Outside& stretch) {
    return stretch.start + std::ssize(stretch.bytes) <= range.start;
  });
  const std::string_view own = own_;
  for (int64_t at = range.start; at < range.stop;) {
    std::string_view run;
    if (next == outside_.end()) {
      run = own.substr(at - outside_size_);
    } else if (at < next->start) {
      run = own.substr(next->own_before - (next->start - at), next->start - at);
    } else {
      run = next->bytes.substr(at - next->start);
      ++next;
    }
    run = run.substr(0, range.stop - at);
    std::memcpy(out + (at - range.start), run.data(), run.size());
    at += std::ssize(run);
  }
}

const std::string& EncodedValue::Joined() const {
  if (outside_.empty()) return own_;
  if (joined_.empty()) {
    joined_.resize(size());
    CopyTo({0, size()}, AsWritableBytes(joined_).data());
  }
  return joined_;
}

uint64_t EncodedValue::Fingerprint() const {
  if (outside_.empty()) return Checksum(own_);
  std::string digests;
  AppendFixed64(Checksum(own_), digests);
  for (const Outside& stretch : outside_) AppendFixed64(Checksum(stretch.bytes), digests);
  return Checksum(digests);
}

void EncodedValue::AddVarint(uint64_t number) {
  for (; number >= 0x80; number >>= 7) own_.push_back(static_cast<char>((number & 0x7F) | 0x80));
  own_.push_back(static_cast<char>(number));
}

void EncodedValue::AddFieldHeader(int number, int64_t length) {
  constexpr uint64_t kLengthDelimited = 2;
  AddVarint((static_cast<uint64_t>(number) << 3) | kLengthDelimited);
  AddVarint(static_cast<uint64_t>(length));
}

void EncodedValue::AddField(int number, const Bytes& bytes) {
  const std::string_view contents = bytes.view();
  AddFieldHeader(number, std::ssize(contents));
  outside_.push_back({size(), std::ssize(own_), contents});
  outside_size_ += std::ssize(contents);
  has_lent_ = has_lent_ || bytes.lent != nullptr;
}

void EncodedValue::AddField(int number, const EncodedValue& message) {
  AddFieldHeader(number, message.size());
  for (const Outside& stretch : message.outside_) {
    outside_.push_back(
        {size() + stretch.start, std::ssize(own_) + stretch.own_before, stretch.bytes});
  }
  own_ += message.own_;
  outside_size_ += message.outside_size_;
  has_lent_ = has_lent_ || message.has_lent_;
}

absl::StatusOr<EncodedValue> EncodeValue(const State& value) { return EncodeAtDepth(value, 0); }

absl::Status ForEachPickle(const State& value,
                           absl::FunctionRef<absl::Status(const Typed&)> visit) {
  const auto* typed = value.As<Typed>();
  if (typed != nullptr && (typed->type == "pickle" || typed->type == "opaque")) {
    SK_RETURN_IF_ERROR(visit(*typed));
  }
  if (const std::vector<State>* parts = typed != nullptr ? &typed->parts : value.items()) {
    for (const State& part : *parts) SK_RETURN_IF_ERROR(ForEachPickle(part, visit));
  } else if (const Map* map = value.As<Map>()) {
    for (const auto& [key, item] : *map) SK_RETURN_IF_ERROR(ForEachPickle(item, visit));
  }
  return absl::OkStatus();
}

absl::StatusOr<State> DecodeValue(std::string_view bytes) {
  Value message;
  SK_RETURN_IF_ERROR(Parse(bytes, "a plain value", message));
  return FromProto(message);
}

}  // namespace shardkeep
