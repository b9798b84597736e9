#include "shardkeep/dcp/engine/value_codec.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/proto/value.pb.h"

namespace shardkeep {
namespace {

using proto::Value;

// Well inside what protobuf parses.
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
  if (const auto* bytes = value.As<Bytes>()) out.set_data(bytes->data);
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

absl::StatusOr<State> FromProto(const Value& in);

template <typename T>
absl::StatusOr<State> SequenceFromProto(const Value::Sequence& in) {
  T sequence;
  sequence.items.reserve(in.items_size());
  for (const Value& item : in.items()) {
    SK_ASSIGN_OR_RETURN(sequence.items.emplace_back(), FromProto(item));
  }
  return State(std::move(sequence));
}

absl::StatusOr<State> MapFromProto(const Value::Sequence& in) {
  Map map;
  for (int i = 0; i + 1 < in.items_size(); i += 2) {
    const Value& key = in.items(i);
    if (key.kind_case() != Value::kText && key.kind_case() != Value::kInteger) break;
    SK_ASSIGN_OR_RETURN(map[key.kind_case() == Value::kText ? Key(key.text()) : Key(key.integer())],
                        FromProto(in.items(i + 1)));
  }
  if (std::cmp_not_equal(2 * map.size(), in.items_size())) {
    return absl::DataLossError("a map has invalid keys");
  }
  return State(std::move(map));
}

absl::StatusOr<State> TypedFromProto(const Value::Sequence& in) {
  if (in.items_size() == 0 || in.items(0).kind_case() != Value::kText) {
    return absl::DataLossError("a typed value has no type");
  }
  Typed typed{in.items(0).text()};
  for (int i = 1; i < in.items_size(); ++i) {
    SK_ASSIGN_OR_RETURN(typed.parts.emplace_back(), FromProto(in.items(i)));
  }
  return State(std::move(typed));
}

absl::StatusOr<State> FromProto(const Value& in) {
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
      return State(in.text());
    case Value::kData:
      return State(Bytes{in.data()});
    case Value::kList:
      return SequenceFromProto<List>(in.list());
    case Value::kTuple:
      return SequenceFromProto<Tuple>(in.tuple());
    case Value::kMap:
      return MapFromProto(in.map());
    case Value::kTyped:
      return TypedFromProto(in.typed());
    case Value::KIND_NOT_SET:
      break;
  }
  if (in.ByteSizeLong() != 0) return absl::DataLossError("a value is of an unknown kind");
  return State();
}

}  // namespace

absl::StatusOr<std::string> EncodeValue(const State& value) {
  Value message;
  SK_RETURN_IF_ERROR(ToProto(value, 0, message));
  if (message.ByteSizeLong() > kLargestValue) {
    return absl::InvalidArgumentError("a plain value may take at most 1 GiB. Use a tensor");
  }
  return message.SerializeAsString();
}

absl::StatusOr<State> DecodeValue(std::string_view bytes) {
  Value message;
  SK_RETURN_IF_ERROR(Parse(bytes, "a plain value", message));
  return FromProto(message);
}

}  // namespace shardkeep
