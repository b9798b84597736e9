#include "shardkeep/storage/foreign/deepspeed/tag_folder.h"

#include <algorithm>
#include <regex>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"

namespace shardkeep {

bool IsDeepSpeedFile(const std::string& name) {
  return (name.ends_with("_model_states.pt") || name.ends_with("_optim_states.pt")) &&
         absl::StrContains(name, "mp_rank_");
}

absl::StatusOr<TagFolder> TagFolder::Of(const std::vector<std::string>& names) {
  static const auto& pattern = *new std::regex(
      R"((bf16_)?(?:zero_pp_rank_(\d{1,7})_)?mp_rank_(\d{2,7})_(model|optim)_states\.pt)");
  TagFolder folder;
  // The first file of each kind, which the other files of that kind must agree with.
  std::string model;
  std::string optimizer;
  for (const std::string& name : names) {
    if (name == "offloaded_tensors") return RefuseDeepSpeed("NVMe offload");
    if (name.starts_with("layer_") && name.ends_with("-model_states.pt")) {
      return RefuseDeepSpeed("pipeline parallelism");
    }
    if (!IsDeepSpeedFile(name)) continue;
    if (name.starts_with("expp_rank_") || absl::StrContains(name, "expert_")) {
      return RefuseDeepSpeed("mixture-of-experts layers");
    }
    std::smatch parts;
    if (!std::regex_match(name, parts, pattern)) continue;
    if (std::stoi(parts[3]) > 0) return RefuseDeepSpeed("tensor or pipeline parallelism");
    if (parts[2].matched) folder.last_rank = std::max(folder.last_rank, std::stoi(parts[2]));
    const bool is_model = parts[4] == "model";
    std::string& first = is_model ? model : optimizer;
    bool& trait = is_model ? folder.has_model_per_rank : folder.is_bf16;
    const bool own = parts[is_model ? 2 : 1].matched;
    if (first.empty()) {
      first = name;
      trait = own;
    }
    if (trait != own) return MixedSaves("it has both " + Quoted(first) + " and " + Quoted(name));
  }
  if (optimizer.empty() && std::ranges::count(names, "zero") > 0) {
    return absl::UnimplementedError(
        "it is a universal checkpoint of DeepSpeed. Give the folder that it was converted from");
  }
  return folder;
}

std::string TagFolder::ModelFile(int rank) const {
  return (has_model_per_rank ? absl::StrCat("zero_pp_rank_", rank, "_") : "") +
         "mp_rank_00_model_states.pt";
}

std::string TagFolder::OptimizerFile(int rank) const {
  return absl::StrCat(is_bf16 ? "bf16_" : "", "zero_pp_rank_", rank, "_mp_rank_00_optim_states.pt");
}

absl::Status RefuseDeepSpeed(const std::string& feature) {
  return absl::UnimplementedError(
      absl::StrCat("DeepSpeed saved it with ", feature,
                   ", and Shardkeep reads only ZeRO's data-parallel layouts. Load it in DeepSpeed, "
                   "and save the whole model from there"));
}

absl::Status MixedSaves(const std::string& evidence) {
  return absl::DataLossError("DeepSpeed's files are not from one save: " + evidence);
}

}  // namespace shardkeep
