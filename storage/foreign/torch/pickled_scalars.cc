#include "shardkeep/storage/foreign/torch/pickled_scalars.h"

#include <algorithm>
#include <cstdlib>

#include "absl/numeric/int128.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "shardkeep/storage/foreign/torch/pickled_values.h"

namespace shardkeep::pickle {
namespace {

using proto::Value;

// How Python pickles dates and times. A date is the year in two bytes, the month and the day. A
// time is the hour, the minute, the second, and the microsecond in three bytes. A datetime has
// both.
constexpr size_t kDateBytes = 4;
constexpr size_t kTimeBytes = 6;
// The bit that holds `fold`: in the month of a datetime, and in the hour of a time.
constexpr int kFoldBit = 0x80;
constexpr int64_t kMicrosecondsPerSecond = 1'000'000;
constexpr int64_t kSecondsPerDay = 86'400;
constexpr size_t kLongestZone = 256;

int BigEndian(std::string_view bytes) {
  int number = 0;
  for (const char byte : bytes) number = number << 8 | static_cast<uint8_t>(byte);
  return number;
}

std::string IsoDate(std::string_view bytes) {
  return absl::StrFormat("%04d-%02d-%02d", BigEndian(bytes.substr(0, 2)),
                         bytes[2] & ~kFoldBit & 0xff, BigEndian(bytes.substr(3, 1)));
}

std::string IsoFraction(int64_t microseconds) {
  return microseconds == 0 ? "" : absl::StrFormat(".%06d", microseconds);
}

std::string IsoTime(std::string_view bytes) {
  return absl::StrFormat("%02d:%02d:%02d%s", bytes[0] & ~kFoldBit & 0xff,
                         BigEndian(bytes.substr(1, 1)), BigEndian(bytes.substr(2, 1)),
                         IsoFraction(BigEndian(bytes.substr(3))));
}

bool IsTimeDelta(const Node& node) {
  const auto is_integer = [](const Node* part) { return part->kind == Node::Kind::kInteger; };
  return node.kind == Node::Kind::kCall && node.Name() == "datetime.timedelta" &&
         node.arguments->is_sequence() && node.arguments->items.size() == 3 &&
         std::ranges::all_of(node.arguments->items, is_integer);
}

// Returns a UTC offset as text, such as "+05:30". Returns nullopt unless the node is a timedelta of
// less than a day.
std::optional<std::string> IsoOffset(const Node& delta) {
  if (!IsTimeDelta(delta)) return std::nullopt;
  const int64_t days = delta.Argument(0).number;
  const int64_t seconds = delta.Argument(1).number;
  const int64_t rest = delta.Argument(2).number;
  if (days < -1 || days > 0 || seconds < 0 || seconds >= kSecondsPerDay || rest < 0 ||
      rest >= kMicrosecondsPerSecond) {
    return std::nullopt;
  }
  const int64_t size = std::abs((days * kSecondsPerDay + seconds) * kMicrosecondsPerSecond + rest);
  const int64_t whole = size / kMicrosecondsPerSecond;
  std::string text =
      absl::StrFormat("%c%02d:%02d", days < 0 ? '-' : '+', whole / 3600, whole / 60 % 60);
  if (size % (60 * kMicrosecondsPerSecond) == 0) return text;
  return text + absl::StrFormat(":%02d", whole % 60) + IsoFraction(size % kMicrosecondsPerSecond);
}

bool ReadMoment(const Node& node, const std::string& type, Value& out) {
  const size_t date_size = type == "time" ? 0 : kDateBytes;
  const std::string bytes = BytesOf(node.Argument(0)).value_or("");
  if (bytes.size() != date_size + (type == "date" ? 0 : kTimeBytes)) return false;
  std::string text = date_size == 0 ? "" : IsoDate(bytes);
  if (type == "date") {
    Typed(out, "date").add_items()->set_text(text);
    return true;
  }
  absl::StrAppend(&text, text.empty() ? "" : "T", IsoTime(bytes.substr(date_size)));
  const Node& zone = node.Argument(1);
  const bool is_named = ClassOf(zone) == "zoneinfo.ZoneInfo._unpickle" &&
                        zone.Argument(0).kind == Node::Kind::kText &&
                        zone.Argument(0).text.size() <= kLongestZone;
  if (!zone.is_none() && !is_named) {
    const std::optional<std::string> offset = IsoOffset(zone.Argument(0));
    if (zone.Name() != "datetime.timezone" || !offset) return false;
    text += *offset;
  }
  Value::Sequence& parts = Typed(out, type.c_str());
  parts.add_items()->set_text(text);
  parts.add_items()->set_integer((bytes[date_size == 0 ? 0 : 2] & kFoldBit) != 0 ? 1 : 0);
  Value& name = *parts.add_items();
  if (is_named) name.set_text(std::string(zone.Argument(0).text));
  return true;
}

// Returns the decimal digits of an integer, or an empty string for any other node.
std::string DigitsOf(const Node& node) {
  if (node.kind == Node::Kind::kInteger) return absl::StrCat(node.number);
  return node.kind == Node::Kind::kBigInteger ? std::string(node.text) : "";
}

bool SetInteger(const std::string& digits, Value& out) {
  const std::string_view size = std::string_view(digits).substr(digits.starts_with('-') ? 1 : 0);
  if (size.empty() || !std::ranges::all_of(size, absl::ascii_isdigit)) return false;
  if (int64_t number = 0; absl::SimpleAtoi(digits, &number)) {
    out.set_integer(number);
  } else {
    out.set_big_integer(digits);
  }
  return true;
}

bool ReadFraction(const Node& node, Value& out) {
  std::string numerator = DigitsOf(node.Argument(0));
  std::string denominator = DigitsOf(node.Argument(1));
  // Older releases of Python pickle a Fraction as text, such as "1/3".
  if (const Node& text = node.Argument(0); text.kind == Node::Kind::kText) {
    const size_t slash = text.text.find('/');
    numerator = text.text.substr(0, slash);
    denominator = slash == std::string_view::npos ? "1" : text.text.substr(slash + 1);
  }
  Value fraction;
  Value::Sequence& parts = Typed(fraction, "Fraction");
  if (!SetInteger(numerator, *parts.add_items()) || !SetInteger(denominator, *parts.add_items())) {
    return false;
  }
  out = std::move(fraction);
  return true;
}

bool ReadUuid(const Node& node, Value& out) {
  absl::uint128 number = 0;
  if (!absl::SimpleAtoi(DigitsOf(node.Attribute("int")), &number)) return false;
  std::string text =
      absl::StrFormat("%016x%016x", absl::Uint128High64(number), absl::Uint128Low64(number));
  for (const size_t dash : {8, 13, 18, 23}) text.insert(dash, "-");
  Typed(out, "UUID").add_items()->set_text(text);
  return true;
}

}  // namespace

bool ReadStandardScalar(const Node& node, Value& out) {
  if (node.kind != Node::Kind::kCall) return false;
  const std::string name = ClassOf(node);
  if (name == "datetime.datetime" || name == "datetime.date" || name == "datetime.time") {
    return ReadMoment(node, name.substr(name.find('.') + 1), out);
  }
  if (name == "fractions.Fraction") return ReadFraction(node, out);
  if (name == "uuid.UUID") return ReadUuid(node, out);
  if (name == "decimal.Decimal" && node.Argument(0).kind == Node::Kind::kText) {
    Typed(out, "Decimal").add_items()->set_text(std::string(node.Argument(0).text));
    return true;
  }
  if (!IsTimeDelta(node)) return false;
  Value::Sequence& parts = Typed(out, "timedelta");
  for (const Node* part : node.arguments->items) parts.add_items()->set_integer(part->number);
  return true;
}

}  // namespace shardkeep::pickle
