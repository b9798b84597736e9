#include "shardkeep/storage/formats/other_runs.h"

#include <algorithm>
#include <map>
#include <regex>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/formats/foreign.h"
#include "shardkeep/storage/formats/hugging_face.h"
#include "shardkeep/storage/formats/torch_dcp.h"
#include "shardkeep/storage/formats/torch_files.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

constexpr char kPointer[] = "latest_checkpoint.txt";
constexpr char kModelFile[] = "model_state_dict.pt";
// What Accelerate saves of an FSDP model.
constexpr char kAccelerateFile[] = "pytorch_model_fsdp.bin";
constexpr int64_t kLargestPointer = 16 << 10;

bool Has(const Names& names, const std::string& name) {
  return std::ranges::binary_search(names, name);
}

// A folder whose save was interrupted is not.
absl::StatusOr<bool> IsCheckpoint(const Location& location) {
  const absl::StatusOr<FileInfo> info = location.store().Stat(location.path());
  if (absl::IsNotFound(info.status())) return false;
  SK_RETURN_IF_ERROR(info.status());
  if (!info->is_folder) return location.Name().find('.') != std::string::npos;
  SK_ASSIGN_OR_RETURN(const Names names, location.store().List(location.path()));
  const auto completes = [](const std::string& name) {
    return MarksCheckpoint(name) && !(IsHuggingFaceWeights(name) && IsOneOfSeveral(name));
  };
  if (std::ranges::any_of(names, completes)) return true;
  return IsOfParts(location, names);
}

// A path that was written on another machine, or before the run was moved, counts by its name.
std::string OwnName(std::string_view path) {
  while (path.ends_with('/')) path.remove_suffix(1);
  if (path.starts_with('/')) path.remove_prefix(path.rfind('/') + 1);
  if (path.starts_with("./")) path.remove_prefix(2);
  return std::string(path);
}

absl::StatusOr<std::string> FollowPointer(const Location& folder, const Names& names) {
  const std::string path = (folder / kPointer).path();
  SK_ASSIGN_OR_RETURN(const auto file, folder.store().Open(path));
  SK_RETURN_IF_ERROR(RefuseLfsPointer(*file, path));
  SK_ASSIGN_OR_RETURN(std::string text,
                      ReadString(*file, 0, std::min(file->size(), kLargestPointer)));
  // Editors add a byte-order mark, and some write UTF-16.
  for (const std::string_view mark : {"\xef\xbb\xbf", "\xff\xfe", "\xfe\xff"}) {
    if (!text.starts_with(mark)) continue;
    text.erase(0, mark.size());
    if (mark.size() == 2) std::erase(text, '\0');
  }
  absl::StripAsciiWhitespace(&text);
  std::string name = OwnName(text);
  if (Has(names, name)) return name;
  return absl::DataLossError(
      text.empty() ? Quoted(path) + " is empty, and should name the newest checkpoint"
                   : absl::StrCat(Quoted(path), " names ", Shortened(Quoted(text), 300),
                                  ", which is not in its folder"));
}

// "optim" for optim_state_dict.pt. Empty if it is no file of torch.save.
std::string PartIn(const std::string& name) {
  static const auto& pattern = *new std::regex(R"((\w+?)(_state_dict)?\.(pt|pth|bin))");
  std::smatch parts;
  return std::regex_match(name, parts, pattern) ? parts[1].str() : "";
}

bool HasPart(const Foreign& checkpoint, const std::string& part) {
  return std::ranges::any_of(checkpoint.catalog().entries,
                             [&](const Entry& entry) { return entry.path[0] == part; });
}

absl::Status AddPart(Foreign& checkpoint, const std::string& name, const std::string& part) {
  if (part.empty() || HasPart(checkpoint, part)) return absl::OkStatus();
  return AddTorchFiles(checkpoint, {{0, name}}, {part});
}

absl::Status AddAccelerateState(Foreign& checkpoint, const Names& names) {
  SK_RETURN_IF_ERROR(AddPart(checkpoint, kAccelerateFile, "model"));
  for (const std::string name : {"optimizer.bin", "scheduler.bin", "scaler.pt"}) {
    if (Has(names, name)) SK_RETURN_IF_ERROR(AddPart(checkpoint, name, PartIn(name)));
  }
  std::map<int, std::string> generators;
  for (int rank = 0; Has(names, absl::StrCat("random_states_", rank, ".pkl")); ++rank) {
    generators[rank] = absl::StrCat("random_states_", rank, ".pkl");
  }
  return generators.empty() ? absl::OkStatus()
                            : AddTorchFiles(checkpoint, generators, {"random_states"});
}

}  // namespace

absl::StatusOr<Names> NamesIn(const Location& location) {
  const absl::StatusOr<FileInfo> info = location.store().Stat(location.path());
  SK_RETURN_IF_ERROR(IgnoreAbsence(info.status()));
  if (!info.ok() || !info->is_folder) return Names();
  return location.store().List(location.path());
}

absl::StatusOr<bool> IsOfParts(const Location& folder, const Names& names) {
  if (Has(names, kModelFile)) return true;
  if (!Has(names, "model")) return false;
  SK_ASSIGN_OR_RETURN(const Names inner, NamesIn(folder / "model"));
  return std::ranges::any_of(inner, IsDcpMetadata) ||
         (Has(inner, kAccelerateFile) && Has(names, "metadata.pth"));
}

std::optional<Progress> ProgressIn(const std::string& name) {
  static const auto& pattern = *new std::regex(
      R"((?:(?:checkpoint|ckpt|model)[-_](?=[eigs]))?(?:epoch[-_=]?(\d{1,18}))?)"
      R"((?:(?:(?:^|[-_])(?:global_step|step|iteration|iter|checkpoint|ckpt)[-_=]?|^)(\d{1,18}))?)"
      R"((\.pt|\.pth|\.ckpt)?)");
  std::smatch parts;
  if (!std::regex_match(name, parts, pattern) || (!parts[1].matched && !parts[2].matched)) {
    return std::nullopt;
  }
  // A file such as 3.pt is as likely to be one rank's.
  if (absl::ascii_isdigit(name[0]) && parts[3].matched) return std::nullopt;
  Progress progress;
  if (parts[1].matched) progress.epoch = std::stoll(parts[1]);
  if (parts[2].matched) progress.step = std::stoll(parts[2]);
  return progress;
}

absl::StatusOr<std::optional<std::string>> FindNewest(const Location& folder, const Names& names) {
  if (Has(names, kPointer)) return FollowPointer(folder, names);
  for (std::string latest : {"latest.pth", "latest.pt"}) {
    if (!Has(names, latest)) continue;
    SK_ASSIGN_OR_RETURN(const std::string link, folder.store().ReadLink((folder / latest).path()));
    if (Has(names, OwnName(link))) return OwnName(link);
    if (!absl::IsNotFound(folder.store().Stat((folder / latest).path()).status())) return latest;
    return absl::DataLossError(absl::StrCat(Quoted((folder / latest).path()), " is a link to ",
                                            Quoted(link), ", which is missing"));
  }
  std::vector<std::pair<Progress, std::string>> numbered;
  for (const std::string& name : names) {
    if (const std::optional<Progress> progress = ProgressIn(name))
      numbered.emplace_back(*progress, name);
  }
  // A folder comes before a file of the same number, which may have only the weights.
  std::ranges::stable_sort(numbered, std::greater<>(), &std::pair<Progress, std::string>::first);
  for (const auto& [progress, name] : numbered) {
    SK_ASSIGN_OR_RETURN(const bool whole, IsCheckpoint(folder / name));
    if (whole) return name;
  }
  return std::nullopt;
}

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenWithSiblings(const Location& folder,
                                                             const Names& names,
                                                             const std::string& name) {
  static const auto& of_rank =
      *new std::regex(R"((?:rank|ema)_?0*([1-9]\d{0,5}))", std::regex::icase);
  static const auto& of_part = *new std::regex("model|optim|optimizer|scheduler|ema");
  const size_t dot = name.rfind('.');
  if (dot == std::string::npos) return nullptr;
  std::map<int, std::string> by_rank = {{0, name}};
  std::map<std::string, std::string> by_part;
  for (const std::string& other : names) {
    if (!other.starts_with(name.substr(0, dot) + "_") || !other.ends_with(name.substr(dot)))
      continue;
    const std::string suffix = other.substr(dot + 1, other.size() - name.size() - 1);
    std::smatch parts;
    if (std::regex_match(suffix, parts, of_rank)) by_rank[std::stoi(parts[1])] = other;
    if (std::regex_match(suffix, of_part)) by_part[suffix] = other;
  }
  if (by_rank.size() == 1 && by_part.empty()) return nullptr;
  auto checkpoint = std::make_unique<Foreign>("torch", folder);
  for (int rank = 1; rank < std::ssize(by_rank); ++rank) {
    if (by_rank.contains(rank)) continue;
    return absl::DataLossError(absl::StrCat("the file of rank ", rank, " is missing beside ",
                                            Quoted((folder / by_rank.rbegin()->second).path())));
  }
  checkpoint->habits().saves_first_ranks = by_rank.size() > 1;
  SK_RETURN_IF_ERROR(AddTorchFiles(*checkpoint, by_rank, {}));
  for (const auto& [part, file] : by_part) SK_RETURN_IF_ERROR(AddPart(*checkpoint, file, part));
  return Foreign::Finish(std::move(checkpoint));
}

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenParts(const Location& folder, const Names& names) {
  SK_ASSIGN_OR_RETURN(const bool is_of_parts, IsOfParts(folder, names));
  if (!is_of_parts) return nullptr;
  SK_ASSIGN_OR_RETURN(const Names of_model, NamesIn(folder / "model"));
  const bool is_dcp = std::ranges::any_of(of_model, IsDcpMetadata);
  auto checkpoint = std::make_unique<Foreign>(is_dcp ? "dcp" : "torch", folder);
  for (const std::string& name : names) {
    if (name == "metadata.pth") SK_RETURN_IF_ERROR(AddTorchFiles(*checkpoint, {{0, name}}, {}));
  }
  for (const std::string& name : names) {
    if (name != "metadata.pth") SK_RETURN_IF_ERROR(AddPart(*checkpoint, name, PartIn(name)));
  }
  for (const std::string& name : names) {
    SK_ASSIGN_OR_RETURN(const Names inner, NamesIn(folder / name));
    checkpoint->Enter(name + "/");
    if (std::ranges::any_of(inner, IsDcpMetadata)) {
      if (!HasPart(*checkpoint, name)) SK_RETURN_IF_ERROR(AddDcp(*checkpoint, inner, {name}));
    } else if (name == "model" && Has(inner, kAccelerateFile)) {
      SK_RETURN_IF_ERROR(AddAccelerateState(*checkpoint, inner));
    }
  }
  return Foreign::Finish(std::move(checkpoint));
}

}  // namespace shardkeep
