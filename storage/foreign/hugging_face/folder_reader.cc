#include "shardkeep/storage/foreign/hugging_face/folder_reader.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/storage/foreign/foreign_reader.h"
#include "shardkeep/storage/foreign/hugging_face/missing_ranks.h"
#include "shardkeep/storage/foreign/hugging_face/safetensors_reader.h"
#include "shardkeep/storage/foreign/json.h"
#include "shardkeep/storage/foreign/torch/file_reader.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

// Returns whether the name is that of pickled weights or their index, such as pytorch_model.bin,
// diffusion_pytorch_model.bin or adapter_model.bin. A trainer's other files, such as
// training_args.bin, are not weights.
bool IsPickled(const std::string& name) {
  return absl::StrContains(name, ".bin") &&
         (absl::StrContains(name, "pytorch_model") || name.starts_with("adapter_model"));
}

bool IsIndex(const std::string& name) {
  return name.ends_with(".json") && (absl::StrContains(name, ".safetensors.index.") ||
                                     (IsPickled(name) && absl::StrContains(name, ".bin.index.")));
}

bool IsData(const std::string& name) {
  return name.ends_with(".safetensors") || (IsPickled(name) && name.ends_with(".bin"));
}

absl::Status AddData(ForeignReader& checkpoint, const std::vector<std::string>& names,
                     const std::map<std::string, std::string>& homes = {}) {
  return names[0].ends_with(".bin") ? AddWholeTorchFiles(checkpoint, names, homes)
                                    : AddSafetensors(checkpoint, names, homes);
}

absl::StatusOr<std::map<std::string, std::string>> ParseWeightMap(std::string_view text) {
  SK_ASSIGN_OR_RETURN(const nlohmann::json index, ParseJsonObject(text, "it"));
  const auto weights = index.find("weight_map");
  if (weights == index.end() || !weights->is_object() || weights->empty()) {
    return absl::DataLossError("it has no weight_map");
  }
  std::map<std::string, std::string> homes;
  for (const auto& [tensor, file] : weights->items()) {
    if (!file.is_string())
      return absl::DataLossError("it names no file for tensor " + Quoted(tensor));
    const std::string& home = homes[tensor] = file.get<std::string>();
    if (!StaysInFolder(home)) {
      return absl::DataLossError(absl::StrCat("it places tensor ", Quoted(tensor), " in ",
                                              Quoted(home),
                                              ", which is not a file of its own folder"));
    }
  }
  return homes;
}

absl::Status AddIndexed(ForeignReader& checkpoint, const std::string& name) {
  const Location& folder = checkpoint.summary().folder;
  const std::string path = (folder / name).path();
  SK_ASSIGN_OR_RETURN(const auto file, folder.store().Open(path));
  checkpoint.WatchForReplacement(path, *file);
  if (file->size() > kLargestJson) {
    return absl::DataLossError(Quoted(path) + " is too large to be an index");
  }
  SK_ASSIGN_OR_RETURN(const std::string text, ReadString(*file, 0, file->size()));
  const auto homes = ParseWeightMap(text);
  if (!homes.ok()) return Within(Quoted(path) + " is damaged", homes.status());
  std::set<std::string> files;
  for (const auto& [tensor, home] : *homes) files.insert(home);
  return AddData(checkpoint, {files.begin(), files.end()}, *homes);
}

}  // namespace

bool IsOneOfSeveral(const std::string& name) {
  return absl::StrContains(name, "-of-0") && !absl::StrContains(name, "-of-00001.");
}

bool IsFromRank(const std::string& name) {
  return name.starts_with("shard-") && absl::StrContains(name, "-model-") &&
         name.ends_with(".safetensors");
}

bool IsHuggingFaceWeights(const std::string& name) { return IsIndex(name) || IsData(name); }

absl::Status AddHuggingFace(ForeignReader& checkpoint, const std::vector<std::string>& names) {
  const Location& folder = checkpoint.summary().folder;
  std::vector<std::string> choices;
  const auto collect = [&](auto wanted) {
    if (choices.empty()) std::ranges::copy_if(names, std::back_inserter(choices), wanted);
  };
  collect([](const std::string& name) { return name == "model.safetensors"; });
  collect([](const std::string& name) { return name == "model.safetensors.index.json"; });
  for (const bool pickled : {false, true}) {
    collect([&](const std::string& name) { return pickled && name == "pytorch_model.bin"; });
    collect([&](const std::string& name) { return IsPickled(name) == pickled && IsIndex(name); });
    collect([&](const std::string& name) { return IsPickled(name) == pickled && IsData(name); });
  }
  if (std::ranges::all_of(choices, IsFromRank)) {
    SK_RETURN_IF_ERROR(AddData(checkpoint, choices));
    return CheckNoRankIsMissing(checkpoint, names);
  }
  if (IsIndex(choices[0]) && choices.size() == 1) return AddIndexed(checkpoint, choices[0]);
  if (std::ranges::all_of(choices, IsOneOfSeveral)) {
    return absl::NotFoundError(
        absl::StrCat(Quoted(folder.path()), " has ", Quoted(choices[0]), " but no ",
                     IsPickled(choices[0]) ? "pytorch_model.bin" : "model.safetensors",
                     ".index.json, so a save or a download is unfinished"));
  }
  if (choices.size() == 1) return AddData(checkpoint, choices);
  for (std::string& choice : choices) choice = Quoted(choice);
  return absl::InvalidArgumentError(absl::StrCat(Quoted(folder.path()), " holds several models (",
                                                 ListSome(choices), "). Give the path of one"));
}

}  // namespace shardkeep
