// Parses the JSON in other tools' files, and returns errors as a status. Called by the code in
// hugging_face/, json_values.cc and module_notes.cc.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"

namespace shardkeep {

// The largest JSON text that is read, in bytes. The safetensors library has this limit for a
// header.
inline constexpr int64_t kLargestJson = 100'000'000;

// Returns the parsed object, or DataLoss if `text` is not a JSON object. `what` is the subject of
// the error message, such as "its header".
inline absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text, const char* what) {
  try {
    nlohmann::json parsed = nlohmann::json::parse(text);
    if (parsed.is_object()) return parsed;
    return absl::DataLossError(absl::StrCat(what, " is not a JSON object"));
  } catch (const nlohmann::json::parse_error& error) {
    return absl::DataLossError(absl::StrCat(what, " is not valid JSON at byte ", error.byte));
  } catch (const nlohmann::json::exception& error) {
    return absl::DataLossError(absl::StrCat(what, " is not valid JSON: ", Printable(error.what())));
  }
}

}  // namespace shardkeep
