// Implements LayOutHuggingFace of export_layout.h, which dcp/export/exporter.cc calls: divides the
// tensors among safetensors files, and adds the index and the assets.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "absl/strings/str_format.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/foreign/framed_file.h"
#include "shardkeep/storage/foreign/hugging_face/safetensors_writer.h"

namespace shardkeep {
namespace {

using nlohmann::json;

// Returns the pattern that matches a config which does not tie its embeddings. A config is searched
// and edited as text. That keeps the rest of it as it is, and Python writes numbers, such as
// Infinity, that are not JSON.
const std::regex& Untied() {
  static const auto& pattern = *new std::regex(R"("tie_word_embeddings"\s{0,8}:\s{0,8}false)");
  return pattern;
}

// Returns the config with its dtype set to the one that most of the weights' elements have, because
// from_pretrained casts the weights to the config's dtype.
std::string WithDType(const std::string& config, const Catalog& catalog) {
  static const auto& pattern =
      *new std::regex(R"re(("(torch_)?dtype"\s{0,8}:\s{0,8})"(b?float16|float32|float64)")re");
  std::map<DType, int64_t> counts;
  for (const Entry& entry : catalog.entries) {
    if (entry.kind == EntryKind::kTensor && entry.tied_to < 0)
      counts[entry.dtype] += Volume(entry.shape);
  }
  const DType usual =
      std::ranges::max_element(counts, {}, &std::pair<const DType, int64_t>::second)->first;
  if (!IsOrdinaryFloat(usual)) return config;
  return std::regex_replace(config, pattern, "$1\"" + ToString(usual) + "\"");
}

// The contents of one safetensors file of the folder.
struct Part {
  std::vector<int> entries;
  int64_t bytes = 0;
  std::map<std::string, std::string> ties;
};

std::vector<Part> Divide(const Contents& contents, const std::vector<int>& tensors, bool tie) {
  const Catalog& catalog = contents.catalog;
  std::vector<Part> parts(1);
  std::vector<size_t> part_of(catalog.entries.size());
  for (const int e : tensors) {
    const Entry& entry = catalog.entries[e];
    if (tie && entry.tied_to >= 0) {
      parts[part_of[entry.tied_to]].ties[Dotted(entry.path)] =
          Dotted(catalog.entries[entry.tied_to].path);
      continue;
    }
    if (parts.back().bytes > 0 && parts.back().bytes + entry.bytes() > contents.max_file_size) {
      parts.emplace_back();
    }
    parts.back().entries.push_back(e);
    parts.back().bytes += entry.bytes();
    part_of[e] = parts.size() - 1;
  }
  return parts;
}

std::string NameOf(size_t part, size_t count) {
  if (count == 1) return "model.safetensors";
  return absl::StrFormat("model-%05d-of-%05d.safetensors", part + 1, count);
}

std::string IndexOf(const Catalog& catalog, const std::vector<Part>& parts) {
  json homes = json::object();
  int64_t bytes = 0;
  for (size_t s = 0; s < parts.size(); ++s) {
    bytes += parts[s].bytes;
    for (const int e : parts[s].entries) {
      homes[Dotted(catalog.entries[e].path)] = NameOf(s, parts.size());
    }
  }
  return json{{"metadata", {{"total_size", bytes}}}, {"weight_map", homes}}.dump(2) + "\n";
}

// Lays out a peft adapter. peft reads one file, and ties nothing. config.json is left out, because
// it would make transformers look for the base model's weights in this folder.
absl::Status LayOutAdapter(const Contents& contents, const std::vector<int>& tensors,
                           Outputs& out) {
  if (contents.process != 0) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(out.files.emplace_back(),
                      SafetensorsFile("adapter_model.safetensors", contents.catalog, tensors, {}));
  for (const auto& [name, bytes] : contents.assets) {
    if (name != kConfigName) out.files.push_back(std::make_unique<FramedFile>(name, bytes));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status LayOutHuggingFace(const Contents& contents, Outputs& out) {
  const Catalog& catalog = contents.catalog;
  SK_ASSIGN_OR_RETURN(const std::vector<int> tensors, FlatTensors(catalog, out));
  if (contents.is_adapter) return LayOutAdapter(contents, tensors, out);
  const auto config = contents.assets.find(kConfigName);
  // Tied names are left out only if the model ties them itself, or its load would miss them.
  const bool tie = contents.loader_makes_ties || config == contents.assets.end() ||
                   !std::regex_search(config->second, Untied());
  const std::vector<Part> parts = Divide(contents, tensors, tie);
  for (size_t s = contents.process; s < parts.size(); s += contents.processes) {
    SK_ASSIGN_OR_RETURN(out.files.emplace_back(), SafetensorsFile(NameOf(s, parts.size()), catalog,
                                                                  parts[s].entries, parts[s].ties));
  }
  if (contents.process != 0) return absl::OkStatus();

  if (parts.size() > 1) {
    out.files.push_back(
        std::make_unique<FramedFile>("model.safetensors.index.json", IndexOf(catalog, parts)));
  }
  for (const auto& [name, bytes] : contents.assets) {
    out.files.push_back(std::make_unique<FramedFile>(
        name, name == kConfigName ? WithDType(bytes, catalog) : bytes));
  }
  if (config == contents.assets.end()) {
    out.warnings.emplace_back(
        "the export has no config.json, which from_pretrained needs. Give it as one of the assets");
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
