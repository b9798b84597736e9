#include "shardkeep/storage/foreign/hugging_face/missing_ranks.h"

#include <algorithm>
#include <regex>
#include <set>

#include "shardkeep/base/status.h"
#include "shardkeep/storage/foreign/compression.h"
#include "shardkeep/storage/foreign/export_layout.h"
#include "shardkeep/storage/foreign/json.h"

namespace shardkeep {
namespace {

// Each SignIn function returns evidence of a missing file, for the error message, or an empty
// string if it finds none.

// Looks for gaps in the files' numbers, which count ranks and parts from 1, and for unfinished
// downloads, whose names begin with the final name.
std::string SignInNames(const std::vector<std::string>& names) {
  static const auto& pattern =
      *new std::regex(R"(\.?shard-(\d{1,7})-model-(\d{1,7})-of-(\d{1,7})\.safetensors(.*))");
  std::set<int> ranks;
  std::set<int> parts;
  int all_parts = 0;
  for (const std::string& name : names) {
    std::smatch words;
    if (!std::regex_match(name, words, pattern)) continue;
    const int dot = name.starts_with('.') ? 1 : 0;
    const std::string whole = name.substr(dot, words.position(4) - dot);
    if (!std::ranges::binary_search(names, whole))
      return Quoted(name) + " is there, and " + Quoted(whole) + " is not";
    ranks.insert(std::stoi(words[1]));
    parts.insert(std::stoi(words[2]));
    all_parts = std::max(all_parts, std::stoi(words[3]));
  }
  for (int rank = 1; !ranks.empty() && rank < *ranks.rbegin(); ++rank) {
    if (!ranks.contains(rank)) return absl::StrCat("no file is of shard ", rank);
  }
  if (all_parts > 0 && !parts.contains(all_parts))
    return absl::StrCat("no file is of part ", all_parts);
  return "";
}

// Looks for an embedding or a final norm with fewer rows than the config's vocabulary or width.
std::string SignInConfig(const Catalog& catalog, const nlohmann::json& config) {
  static const auto& embedding = *new std::regex(
      R"((.*\.)?(embed_tokens|tok_embeddings|word_embeddings|wte|lm_head)\.weight)");
  static const auto& final_norm =
      *new std::regex(R"((model\.norm|norm|(transformer\.)?ln_f)\.weight)");
  for (const Entry& entry : catalog.entries) {
    const std::string name = Dotted(entry.path);
    if (entry.shape.empty() || name.size() > 256) continue;
    const char* key = std::regex_match(name, embedding)    ? "vocab_size"
                      : std::regex_match(name, final_norm) ? "hidden_size"
                                                           : "";
    const auto size = config.find(key);
    if (size == config.end() || !size->is_number_integer()) continue;
    if (entry.shape[0] < size->get<int64_t>()) {
      return absl::StrCat(Quoted(name), " has ", entry.shape[0], " rows, and config.json has ", key,
                          " ", size->get<int64_t>());
    }
  }
  return "";
}

}  // namespace

absl::Status CheckNoRankIsMissing(const CheckpointReader& checkpoint,
                                  const std::vector<std::string>& names) {
  const Location& folder = checkpoint.summary().folder;
  std::string sign = SignInNames(names);
  if (sign.empty() && std::ranges::binary_search(names, kConfigName)) {
    SK_ASSIGN_OR_RETURN(const auto file, folder.store().Open((folder / kConfigName).path()));
    SK_ASSIGN_OR_RETURN(const std::string text, Unpack(*file, {{0, file->size()}}, kLargestJson));
    // A config that is not valid JSON is ignored, since the weights do not depend on it.
    if (const auto config = ParseJsonObject(text, ""); config.ok()) {
      sign = SignInConfig(checkpoint.catalog(), *config);
    }
  }
  if (sign.empty()) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(Quoted(folder.path()), " lacks a rank's file: ", sign));
}

}  // namespace shardkeep
