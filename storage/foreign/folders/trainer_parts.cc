#include "shardkeep/storage/foreign/folders/trainer_parts.h"

#include <algorithm>
#include <map>
#include <regex>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/deepspeed/tag_folder.h"
#include "shardkeep/storage/foreign/deepspeed/zero_reader.h"
#include "shardkeep/storage/foreign/folders/file_names.h"
#include "shardkeep/storage/foreign/foreign_reader.h"
#include "shardkeep/storage/foreign/hugging_face/folder_reader.h"
#include "shardkeep/storage/foreign/hugging_face/safetensors_reader.h"
#include "shardkeep/storage/foreign/json_values.h"
#include "shardkeep/storage/foreign/torch/dcp_reader.h"
#include "shardkeep/storage/foreign/torch/file_reader.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;
using FilesByRank = std::map<int, std::string>;

// The names under which Accelerate saves an FSDP model: a file if whole, and a folder if sharded.
constexpr char kFsdpFile[] = "pytorch_model_fsdp.bin";
constexpr char kFsdpFolder[] = "pytorch_model_fsdp_0";

// Returns the key of the part that a file holds, such as "optim" for optim_state_dict.pt. Returns
// an empty string if the name is not that of a part's file.
std::string PartIn(const std::string& name) {
  static const auto& pattern =
      *new std::regex(R"((\w+?)(_state_dict)?\.(pt|pth|bin|pkl|safetensors))");
  if (name == kTrainerState) return "trainer_state";
  if (name == "dl_state_dict.bin") return "dl_state_dict";
  std::smatch parts;
  return std::regex_match(name, parts, pattern) ? parts[1].str() : "";
}

bool IsDamage(const absl::Status& status) {
  return absl::IsDataLoss(status) || absl::IsInvalidArgument(status);
}

// Returns whether the error lies in the files, and not in the store or the rights to it.
bool IsUnreadable(const absl::Status& status) {
  return IsDamage(status) || absl::IsNotFound(status) || absl::IsUnimplemented(status);
}

absl::Status CheckRanks(const Location& folder, const FilesByRank& by_rank) {
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    if (by_rank.contains(rank)) continue;
    return absl::DataLossError(absl::StrCat("the file of rank ", rank, " is missing beside ",
                                            Quoted((folder / by_rank.rbegin()->second).path())));
  }
  return absl::OkStatus();
}

// Adds files in which each rank has its own version of the same object, such as its generators or
// its EMA. The files are not shards, so a rank without a file may take the lowest rank's.
absl::Status AddOwnVersions(ForeignReader& checkpoint, const FilesByRank& files, const Path& base) {
  const size_t first = checkpoint.catalog().entries.size();
  SK_RETURN_IF_ERROR(AddTorchFiles(checkpoint, files, base));
  checkpoint.MarkInterchangeable(first);
  return absl::OkStatus();
}

// Returns the name of the tag folder that DeepSpeed has saved in a checkpoint of the transformers
// Trainer or of Accelerate. Returns an empty string unless there is exactly one such folder.
absl::StatusOr<std::string> FindInnerTag(const Location& folder, const Names& names) {
  const auto is_tag = [](const std::string& name) {
    return name.starts_with("global_step") || name == "pytorch_model";
  };
  if (!HasTrainerState(names) || std::ranges::count_if(names, is_tag) != 1) return "";
  const std::string& tag = *std::ranges::find_if(names, is_tag);
  SK_ASSIGN_OR_RETURN(const Names inside, NamesIn(folder / tag));
  return std::ranges::any_of(inside, IsDeepSpeedFile) ? tag : "";
}

// Adds the tag folder `tag` of a trainer's checkpoint, in the layout of that trainer's other
// checkpoints: the weights at the top level, and the rest as parts beside them.
absl::Status AddInnerTag(ForeignReader& checkpoint, const std::string& tag, bool with_weights) {
  SK_ASSIGN_OR_RETURN(const Names inside, NamesIn(checkpoint.summary().folder / tag));
  const std::string above = checkpoint.Enter(tag + "/");
  const absl::Cleanup leave = [&] { checkpoint.Enter(above); };
  DeepSpeedKeys keys{std::nullopt, {"optimizer"}, {"deepspeed"}};
  if (with_weights) keys.model = Path();
  SK_RETURN_IF_ERROR(AddDeepSpeed(checkpoint, inside, keys));
  checkpoint.quirks().side_parts.emplace_back("deepspeed");
  return absl::OkStatus();
}

// Adds the files and subfolders of one folder that are not in the checkpoint yet.
class PartAdder {
 public:
  // `above` is the folder's path relative to the checkpoint's folder: empty, or ending in a slash.
  PartAdder(ForeignReader& checkpoint, std::string above, const Names& names)
      : checkpoint_(checkpoint), above_(std::move(above)), names_(names) {}

  // `beside` says that the checkpoint already has its main files, and that this folder's other
  // files lie beside them. Only well-known names then count as parts.
  absl::Status AddAll(bool beside) {
    static const auto& of_rank = *new std::regex(R"((rng_state|random_states)_(\d{1,6})\.\w+)");
    std::map<std::string, FilesByRank> parts;
    Names folders;
    for (const std::string& name : Unread()) {
      std::smatch words;
      if (name.find('.') == std::string::npos) {
        folders.push_back(name);
      } else if (IsSideFile(name) && std::regex_match(name, words, of_rank)) {
        parts[words[1]][std::stoi(words[2])] = name;
      } else if (IsSideFile(name) || (!beside && !PartIn(name).empty() && !name.ends_with(".pkl") &&
                                      !name.ends_with(".safetensors"))) {
        parts[PartIn(name)].try_emplace(0, name);
      }
    }
    for (const auto& [part, files] : parts) SK_RETURN_IF_ERROR(AddFiles(part, files, beside));
    for (const std::string& name : folders) SK_RETURN_IF_ERROR(AddFolder(name, beside));
    for (const std::string& name : Unread()) {
      const bool is_weights = IsHuggingFaceWeights(name) && !name.ends_with(".json");
      if (IsTorchFileName(name) || IsSideFile(name) || is_weights || name.ends_with(".bin") ||
          name.ends_with(".pkl"))
        LeaveOut(name);
    }
    return absl::OkStatus();
  }

  absl::Status AddFiles(const std::string& part, const FilesByRank& files, bool beside) {
    const std::string& first = files.begin()->second;
    return AddPart(part, first, beside, [&] {
      SK_RETURN_IF_ERROR(CheckRanks(checkpoint_.summary().folder / above_, files));
      if (first == kTrainerState) return AddJsonValues(checkpoint_, first, {part});
      if (first.ends_with(".safetensors")) return AddSafetensors(checkpoint_, {first}, {}, {part});
      return AddOwnVersions(checkpoint_, files, {part});
    });
  }

 private:
  // Returns the names in the folder that are not hidden, and are neither added nor left out yet.
  Names Unread() const {
    std::set<std::string> read = noted_;
    for (const CheckpointReader::File& file : checkpoint_.summary().files) read.insert(file.name);
    Names unread = names_;
    std::erase_if(unread, [&](const std::string& name) {
      return name.starts_with('.') || read.contains(above_ + name);
    });
    return unread;
  }

  void LeaveOut(const std::string& name, const std::string& reason = "") {
    if (!noted_.insert(above_ + name).second) return;
    checkpoint_.quirks().left_out.push_back(
        absl::StrCat(Quoted(above_ + name), " is left out", reason.empty() ? "" : ": ", reason));
  }

  // Calls `add` to add the file or folder `name` under the key `part`. With `beside`, a part that
  // cannot be read is left out, since it must not keep anyone from loading the weights.
  absl::Status AddPart(const std::string& part, const std::string& name, bool beside,
                       absl::FunctionRef<absl::Status()> add) {
    const auto has_its_key = [&, dotted = part + "."](const Entry& entry) {
      return entry.path[0] == part || entry.path[0].name().starts_with(dotted);
    };
    if (std::ranges::any_of(checkpoint_.catalog().entries, has_its_key)) {
      LeaveOut(name, "the checkpoint has another part named " + Quoted(part));
      return absl::OkStatus();
    }
    FormatQuirks& quirks = checkpoint_.quirks();
    if (beside) quirks.side_parts.push_back(part);
    absl::Status status = add();
    if (!beside || !IsUnreadable(status)) return status;
    LeaveOut(name, std::string(status.message()));
    if (IsDamage(status) && quirks.damaged_part.empty())
      quirks.damaged_part = std::string(status.message());
    return absl::OkStatus();
  }

  absl::Status AddFolder(const std::string& name, bool beside) {
    const Location folder = checkpoint_.summary().folder / (above_ + name);
    const absl::StatusOr<Names> inside = NamesIn(folder);
    if (!inside.ok())
      return absl::IsUnavailable(inside.status()) ? inside.status() : absl::OkStatus();
    checkpoint_.Enter(above_ + name + "/");
    const absl::Cleanup leave = [&] { checkpoint_.Enter(above_); };
    if (std::ranges::any_of(*inside, IsDcpMetadata) && (!beside || name.starts_with("optimizer"))) {
      return AddPart(name, name, beside, [&] { return AddDcp(checkpoint_, *inside, {name}); });
    }
    if (!beside && name == "model" && Lists(*inside, kFsdpFile)) {
      PartAdder inner(checkpoint_, above_ + name + "/", *inside);
      SK_RETURN_IF_ERROR(inner.AddFiles(name, {{0, kFsdpFile}}, false));
      return inner.AddAll(true);
    }
    if (above_.empty() && std::ranges::any_of(*inside, IsDeepSpeedFile)) {
      SK_ASSIGN_OR_RETURN(const std::string tag,
                          FindInnerTag(checkpoint_.summary().folder, names_));
      if (tag == name) {
        return AddPart("optimizer", name, beside,
                       [&] { return AddInnerTag(checkpoint_, tag, false); });
      }
    }
    SK_ASSIGN_OR_RETURN(const Names data, FindLookalikes(folder, *inside));
    if (!data.empty() || std::ranges::any_of(*inside, IsHuggingFaceWeights))
      LeaveOut(name, "Shardkeep does not read its layout as a part");
    return absl::OkStatus();
  }

  ForeignReader& checkpoint_;
  const std::string above_;
  const Names& names_;
  // The paths that LeaveOut has reported.
  std::set<std::string> noted_;
};

// What the name of a sibling (a file that adds a suffix to the main file's name) says: the rank or
// the part in its suffix, and the `name` of the main file. iter_5_optim.pt has the part "optim" and
// the name iter_5.pt.
struct Sibling {
  int rank = 0;
  std::string part;
  std::string name;
};

std::optional<Sibling> AsSibling(const std::string& other) {
  static const auto& pattern = *new std::regex(
      R"((.+?)_(?:(?:rank|ema)_?0*([1-9]\d{0,5})|(model|optim|optimizer|scheduler|ema))(\.\w+))",
      std::regex::icase);
  std::smatch parts;
  if (!std::regex_match(other, parts, pattern)) return std::nullopt;
  return Sibling{parts[2].matched ? std::stoi(parts[2]) : 0, parts[3],
                 parts[1].str() + parts[4].str()};
}

// Returns whether the model is a file or a DCP folder beside those of the other parts.
absl::StatusOr<bool> HasModelPart(const Location& folder, const Names& names) {
  if (Lists(names, "model_state_dict.pt")) return true;
  for (const std::string extension : {".pt", ".pth"}) {
    if (Lists(names, "model" + extension) &&
        (Lists(names, "optimizer" + extension) || Lists(names, "optim" + extension))) {
      return true;
    }
  }
  const std::string model = Lists(names, kFsdpFolder) ? kFsdpFolder : "model";
  if (!Lists(names, model)) return false;
  SK_ASSIGN_OR_RETURN(const Names inner, NamesIn(folder / model));
  return std::ranges::any_of(inner, IsDcpMetadata) ||
         (Lists(inner, kFsdpFile) && Lists(names, "metadata.pth"));
}

// Opens a tag folder of DeepSpeed, or a trainer's checkpoint with the master weights of its inner
// tag folder. Returns null for any other folder, and for one whose Hugging Face weights are to be
// read instead: an adapter's, or those beside DeepSpeed's files that cannot be read.
absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenDeepSpeed(const Location& folder,
                                                                const Names& names) {
  const bool is_tag = std::ranges::any_of(names, IsDeepSpeedFile);
  SK_ASSIGN_OR_RETURN(const std::string tag, FindInnerTag(folder, names));
  if (!is_tag && tag.empty()) return nullptr;
  const bool has_weights = std::ranges::any_of(names, IsHuggingFaceWeights);
  if (has_weights && Lists(names, "adapter_config.json")) return nullptr;
  auto opened =
      ForeignReader::Make(is_tag ? "torch" : "hf", folder, [&](ForeignReader& checkpoint) {
        if (is_tag) return AddDeepSpeed(checkpoint, names, {});
        checkpoint.quirks().side_parts.emplace_back("optimizer");
        SK_RETURN_IF_ERROR(AddInnerTag(checkpoint, tag, true));
        Names others = names;
        std::erase_if(others, [&](const std::string& name) {
          return name == tag || IsHuggingFaceWeights(name);
        });
        return PartAdder(checkpoint, "", others).AddAll(true);
      });
  if (has_weights && IsUnreadable(opened.status())) return nullptr;
  return opened;
}

}  // namespace

bool IsSideFile(const std::string& name) {
  static const auto& pattern = *new std::regex(
      R"((optimizer|scheduler|scaler|sampler|dl_state_dict|rng_state|random_states|training_args)"
      R"(|custom_checkpoint|meta|common|optim|lr_scheduler|training_state|ema)(_\d{1,6})?\.(pt|pth|bin|pkl))"
      R"(|model_\d{1,6}\.safetensors|pytorch_model_\d{1,6}\.bin)");
  return name == kTrainerState || std::regex_match(name, pattern);
}

bool HasTrainerState(const Names& names) {
  return std::ranges::any_of(names, [](const std::string& name) {
    return (name.starts_with("optimizer") || name.starts_with("scheduler") ||
            name.starts_with("rng_state") || name.starts_with("random_states")) &&
           IsSideFile(name);
  });
}

bool IsSibling(const std::string& name, const Names& names) {
  const std::optional<Sibling> sibling = AsSibling(name);
  return sibling && Lists(names, sibling->name) &&
         (ProgressIn(sibling->name) || IsCalledLast(sibling->name));
}

absl::StatusOr<bool> HasFilePerPart(const Location& folder, const Names& names) {
  SK_ASSIGN_OR_RETURN(const std::string tag, FindInnerTag(folder, names));
  return tag.empty() ? HasModelPart(folder, names) : true;
}

absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenToolFolder(const Location& folder,
                                                                 const Names& names) {
  if (auto opened = OpenDeepSpeed(folder, names); !opened.ok() || *opened != nullptr) return opened;
  const bool is_dcp = std::ranges::any_of(names, IsDcpMetadata);
  const bool has_ranks = !is_dcp && std::ranges::any_of(names, IsRankFile);
  bool is_of_parts = false;
  if (!is_dcp && !has_ranks) {
    SK_ASSIGN_OR_RETURN(is_of_parts, HasModelPart(folder, names));
  }
  const bool is_hf = !is_dcp && !has_ranks && !is_of_parts;
  if (is_hf && std::ranges::none_of(names, IsHuggingFaceWeights)) return nullptr;
  bool has_dcp = is_dcp;
  if (is_of_parts) {
    SK_ASSIGN_OR_RETURN(const Names of_model, NamesIn(folder / "model"));
    has_dcp = Lists(names, kFsdpFolder) || std::ranges::any_of(of_model, IsDcpMetadata);
  }
  return ForeignReader::Make(
      is_hf     ? "hf"
      : has_dcp ? "dcp"
                : "torch",
      folder, [&](ForeignReader& checkpoint) {
        if (is_dcp) SK_RETURN_IF_ERROR(AddDcp(checkpoint, names, {}));
        if (has_ranks) SK_RETURN_IF_ERROR(AddRankFiles(checkpoint, names));
        if (is_of_parts && Lists(names, "metadata.pth")) {
          SK_RETURN_IF_ERROR(AddTorchFiles(checkpoint, {{0, "metadata.pth"}}, {}));
        }
        if (is_hf) {
          Names weights = names;
          std::erase_if(weights, IsSideFile);
          SK_RETURN_IF_ERROR(AddHuggingFace(
              checkpoint, std::ranges::any_of(weights, IsHuggingFaceWeights) ? weights : names));
          // Many published models come with the log of their training, which is no part of them.
          const bool is_numbered = ProgressIn(folder.Normalized().Name()).has_value();
          if (!HasTrainerState(names) && !is_numbered) return absl::OkStatus();
        }
        return PartAdder(checkpoint, "", names).AddAll(!is_of_parts);
      });
}

absl::StatusOr<std::unique_ptr<CheckpointReader>> OpenWithSiblings(const Location& file) {
  const std::string name = file.Name();
  const Location folder = file.Parent();
  if (!ProgressIn(name) && !IsCalledLast(name)) return nullptr;
  const absl::StatusOr<Names> names = folder.store().List(folder.path());
  // The right to read one file need not come with the right to list its folder.
  if (absl::IsPermissionDenied(names.status())) return nullptr;
  SK_RETURN_IF_ERROR(names.status());
  FilesByRank by_rank = {{0, name}};
  std::map<std::string, std::string> by_part;
  const std::string stem = name.substr(0, name.rfind('.'));
  for (const std::string& other : *names) {
    const std::optional<Sibling> sibling =
        other.starts_with(stem) ? AsSibling(other) : std::nullopt;
    if (!sibling || sibling->name != name) continue;
    (sibling->part.empty() ? by_rank[sibling->rank] : by_part[sibling->part]) = other;
  }
  if (by_rank.size() == 1 && by_part.empty()) return nullptr;
  SK_RETURN_IF_ERROR(CheckRanks(folder, by_rank));
  auto checkpoint = std::make_unique<ForeignReader>("torch", folder);
  checkpoint->quirks().saves_first_ranks = by_rank.size() > 1;
  SK_RETURN_IF_ERROR(AddOwnVersions(*checkpoint, by_rank, {}));
  PartAdder adder(*checkpoint, "", *names);
  for (const auto& [part, other] : by_part) {
    SK_RETURN_IF_ERROR(adder.AddFiles(part, {{0, other}}, part != "model"));
  }
  return ForeignReader::Finish(std::move(checkpoint));
}

}  // namespace shardkeep
