#include "shardkeep/storage/foreign/json_values.h"

#include <array>
#include <limits>

#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/proto/value.pb.h"
#include "shardkeep/storage/foreign/json.h"

namespace shardkeep {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr std::array<std::pair<std::string_view, double>, 3> kNonFinite = {
    {{"NaN", std::numeric_limits<double>::quiet_NaN()},
     {"Infinity", kInfinity},
     {"-Infinity", -kInfinity}}};

// Returns the text with each bare NaN, Infinity and -Infinity turned into a string that begins with
// a NUL, because JSON has no such words. SetText turns those strings back into numbers.
std::string QuoteNonFinite(std::string_view text) {
  std::string quoted;
  for (bool in_string = false; !text.empty();) {
    const auto* word = std::ranges::find_if(
        kNonFinite, [&](const auto& one) { return !in_string && text.starts_with(one.first); });
    size_t length = in_string && text[0] == '\\' ? 2 : 1;
    if (word != kNonFinite.end()) {
      length = word->first.size();
      quoted.append("\"\\u0000").append(word->first).append("\"");
    } else {
      in_string ^= text[0] == '"';
      quoted += text.substr(0, length);
    }
    text.remove_prefix(std::min(length, text.size()));
  }
  return quoted;
}

void SetText(const std::string& text, proto::Value& out) {
  for (const auto& [word, number] : kNonFinite) {
    if (text.starts_with('\0') && text.substr(1) == word) return out.set_real(number);
  }
  out.set_text(text);
}

absl::Status SetValue(const nlohmann::json& in, size_t depth, proto::Value& out) {
  if (depth >= kMaxDepth) return absl::DataLossError("it is nested too deeply");
  if (in.is_object() || in.is_array()) {
    proto::Value::Sequence& items = in.is_object() ? *out.mutable_map() : *out.mutable_list();
    for (const auto& [key, item] : in.items()) {
      if (in.is_object()) items.add_items()->set_text(key);
      SK_RETURN_IF_ERROR(SetValue(item, depth + 1, *items.add_items()));
    }
  } else if (in.is_string()) {
    SetText(in.get_ref<const std::string&>(), out);
  } else if (in.is_boolean()) {
    out.set_boolean(in.get<bool>());
  } else if (in.is_number_float()) {
    out.set_real(in.get<double>());
  } else if (in.is_number_unsigned() && !std::in_range<int64_t>(in.get<uint64_t>())) {
    out.set_big_integer(in.dump());
  } else if (in.is_number()) {
    out.set_integer(in.get<int64_t>());
  }
  return absl::OkStatus();
}

absl::Status AddKeys(ForeignReader& checkpoint, ReadFile& file, const Path& base) {
  SK_ASSIGN_OR_RETURN(const std::string text, Unpack(file, {{0, file.size()}}, kLargestJson));
  checkpoint.AddToId(Checksum(text));
  SK_ASSIGN_OR_RETURN(const nlohmann::json object, ParseJsonObject(QuoteNonFinite(text), "it"));
  for (const auto& [key, item] : object.items()) {
    Path path = base;
    path.emplace_back(key);
    proto::Value value;
    SK_RETURN_IF_ERROR(SetValue(item, path.size(), value));
    checkpoint.AddValue(std::move(path), {{0, value.SerializeAsString()}});
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status AddJsonValues(ForeignReader& checkpoint, const std::string& name, const Path& base) {
  SK_ASSIGN_OR_RETURN(const int file, checkpoint.AddFile(name));
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, checkpoint.Handle(file));
  return checkpoint.Blame(file, AddKeys(checkpoint, *handle, base));
}

}  // namespace shardkeep
