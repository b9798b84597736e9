#include "shardkeep/storage/run/foreign_folder_search.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/parallel.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/deepspeed/tag_folder.h"
#include "shardkeep/storage/foreign/folders/file_names.h"
#include "shardkeep/storage/foreign/folders/trainer_parts.h"
#include "shardkeep/storage/foreign/hugging_face/folder_reader.h"
#include "shardkeep/storage/foreign/torch/dcp_reader.h"
#include "shardkeep/storage/foreign/torch/file_reader.h"
#include "shardkeep/storage/native/index.h"
#include "shardkeep/storage/run/run_folder.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

constexpr int kOpenedAtOnce = 8;
// The files that the transformers Trainer and Accelerate write last, or nearly so.
constexpr std::initializer_list<const char*> kClosingFiles = {kTrainerState, "random_states_0.pkl"};

bool IsPieceOfSave(const std::string& name) {
  return name.ends_with(".distcp") || name.ends_with(kShardSuffix) || IsHuggingFaceWeights(name) ||
         IsSideFile(name);
}

class FolderSearch {
 public:
  FolderSearch(const Location& root, std::string above, const Names& names, ForeignRun& run)
      : root_(root), above_(std::move(above)), names_(names), run_(run) {}

  absl::Status Run(bool only_numbered) {
    SK_ASSIGN_OR_RETURN(const std::set<std::string> links,
                        ReadPointers(root_, above_, names_, run_.pointer));
    std::vector<Candidate> candidates;
    for (const std::string& name : names_) {
      const bool is_sure = ProgressIn(name) || above_ + name == run_.pointer.target;
      const bool is_possible = !only_numbered &&
                               (IsTorchFileName(name) || IsCalledCheckpoint(name)) &&
                               !IsRankFile(name) && !IsDeepSpeedFile(name) && name != "checkpoint";
      if ((is_sure || is_possible) && !IsNeverResumed(name) && !IsSibling(name, names_) &&
          !links.contains(name)) {
        candidates.push_back({name, is_sure});
      }
    }
    const int at_once = std::min(kOpenedAtOnce, RequestsAtOnce(root_.store()));
    SK_RETURN_IF_ERROR(InParallel(std::ssize(candidates), at_once,
                                  [&](int64_t i) { return Examine(candidates[i]); }));
    DropUnknown(candidates);
    FindInterrupted(candidates);
    DropStrangers(candidates);
    for (Candidate& candidate : candidates) {
      if (candidate.found) run_.checkpoints.push_back(*std::move(candidate.found));
    }
    return absl::OkStatus();
  }

 private:
  // A file or subfolder whose name suggests that it may be a checkpoint.
  struct Candidate {
    std::string name;
    // Whether its name, or a pointer file such as `latest`, says that the candidate is a checkpoint
    // of the run.
    bool is_sure = false;
    // The listing of the candidate, if it is a folder.
    Names inside;
    std::optional<ForeignCheckpoint> found;
    // Whether the candidate is a file whose extension says nothing, and whose contents are of no
    // known format.
    bool is_unknown = false;
  };

  Location PathOf(const std::string& name) const { return root_ / (above_ + name); }

  absl::Status Examine(Candidate& candidate) const {
    const Location path = PathOf(candidate.name);
    const absl::StatusOr<FileInfo> info = path.store().Stat(path.path());
    if (!info.ok()) return IgnoreAbsence(info.status());
    return IgnoreAbsence(info->is_folder ? ExamineFolder(candidate) : ExamineFile(candidate));
  }

  absl::Status ExamineFile(Candidate& candidate) const {
    const std::string& name = candidate.name;
    const std::string extension = std::filesystem::path(name).extension();
    const bool is_named_so = IsTorchFileName(name) || extension == ".safetensors" ||
                             above_ + name == run_.pointer.target;
    if (IsPointerName(name) || (!is_named_so && !extension.empty() && extension != ".bin" &&
                                extension != ".pkl" && extension != ".tar")) {
      return absl::OkStatus();
    }
    ForeignCheckpoint other = ExamineForeign(root_, above_ + name);
    if (absl::IsUnavailable(other.fault)) return other.fault;
    // InvalidArgument is OpenCheckpoint's error for contents of no known format.
    candidate.is_unknown = !is_named_so && absl::IsInvalidArgument(other.fault);
    candidate.found = std::move(other);
    return absl::OkStatus();
  }

  absl::Status ExamineFolder(Candidate& candidate) const {
    const std::string name = above_ + candidate.name;
    const Location folder = root_ / name;
    SK_ASSIGN_OR_RETURN(candidate.inside, folder.store().List(folder.path()));
    const Names& inside = candidate.inside;
    SK_ASSIGN_OR_RETURN(const bool has_index, HasIndex(folder, inside));
    // Lightning writes meta.pt after the folder's other files.
    const bool lacks_meta = name.ends_with(".ckpt") && Lists(inside, kMetadataName) &&
                            !Lists(inside, "meta.pt") && absl::StrContains(name, "=");
    if (has_index && !lacks_meta) {
      candidate.found = ExamineForeign(root_, name);
      return absl::OkStatus();
    }
    SK_ASSIGN_OR_RETURN(Names data, FindLookalikes(folder, inside));
    std::erase_if(data, IsPieceOfSave);
    // A trainer that wrote its closing file has finished, so its weights are here in some unknown
    // layout.
    for (const char* closing : kClosingFiles) {
      if (Lists(inside, closing) && std::ranges::none_of(inside, IsHuggingFaceWeights))
        data.emplace_back(closing);
    }
    if (IsCalledOutput(candidate.name)) return absl::OkStatus();
    if (!data.empty() && !lacks_meta) {
      candidate.found = Faulty(
          ForeignByName(root_, name),
          absl::UnimplementedError(absl::StrCat(
              Quoted(folder.path()),
              " holds a checkpoint in a layout that Shardkeep does not read (", Quoted(data[0]),
              "). Convert it with the trainer's own tool, or give a file of it")));
    } else if (std::ranges::any_of(inside, IsPieceOfSave)) {
      candidate.found = ForeignByName(root_, name);
    }
    return absl::OkStatus();
  }

  // Drops the files of no known format that are no checkpoints. Such a file stays, as a damaged
  // checkpoint, if it is named like the files that can be read, as step_20.bin is beside
  // step_10.bin, or is called just last.bin, checkpoint.pkl or the like.
  static void DropUnknown(std::vector<Candidate>& candidates) {
    std::set<std::string> series;
    for (const Candidate& candidate : candidates) {
      if (!candidate.found || !candidate.found->fault.ok() || !candidate.inside.empty()) continue;
      series.insert(WithoutDigits(candidate.name));
    }
    for (Candidate& candidate : candidates) {
      if (!candidate.is_unknown || series.contains(WithoutDigits(candidate.name))) continue;
      if (!IsOnlyCheckpointName(candidate.name)) candidate.found.reset();
    }
  }

  // Marks a folder as unfinished if it lacks a closing file (kClosingFiles) that its neighbours
  // have: its save was cut off before that file.
  static void FindInterrupted(std::vector<Candidate>& candidates) {
    // Only the start of a name counts here, so that step_5_hf is not taken for a save after step_4.
    const auto start_of = [](const std::string& name) {
      return name.substr(0, name.find_first_of("0123456789"));
    };
    for (const char* closing : kClosingFiles) {
      std::set<std::string> closed;
      for (const Candidate& candidate : candidates) {
        if (Lists(candidate.inside, closing)) closed.insert(start_of(candidate.name));
      }
      for (auto& [name, is_sure, inside, found, is_unknown] : candidates) {
        if (!found || !closed.contains(start_of(name)) || inside.empty() ||
            Lists(inside, closing) || Lists(inside, kIndexName)) {
          continue;
        }
        found->info.condition = Condition::kUnfinished;
        found->info.damage.clear();
        found->fault = absl::OkStatus();
      }
    }
  }

  // Returns whether the candidate's name or place says that it is a checkpoint to resume from.
  bool IsCalledSo(const Candidate& candidate) const {
    return candidate.is_sure || IsCalledCheckpoint(candidate.name) || !above_.empty() ||
           root_.Normalized().Name() == "checkpoints";
  }

  // Returns whether a readable or damaged candidate is a checkpoint of the run. `with_state` has
  // the series (names without their digits) in which some checkpoint is more than weights.
  bool Belongs(const Candidate& candidate, const ForeignCheckpoint& found,
               const std::set<std::string>& with_state) const {
    const std::string& name = candidate.name;
    const bool is_file = candidate.inside.empty();
    if (found.has_optimizer) return true;
    // A Trainer's final model has its counters, and nothing to go on training from.
    if (!is_file && !candidate.is_sure && !IsCalledLast(name)) return false;
    if (with_state.contains(WithoutDigits(name))) return true;
    if (IsCalledOutput(name)) return false;
    if (candidate.is_sure || found.has_counter) return true;
    if (IsCalledLast(name) || name.starts_with("checkpoint.")) return true;
    return is_file && !found.fault.ok() && IsCalledSo(candidate);
  }

  // Drops the candidates that do not belong to the run: data sets, tokenizers, samples and final
  // weights may lie in a run folder too.
  void DropStrangers(std::vector<Candidate>& candidates) const {
    std::set<std::string> with_state;
    for (const Candidate& candidate : candidates) {
      if (candidate.found && candidate.found->has_state()) {
        with_state.insert(WithoutDigits(candidate.name));
      }
    }
    for (Candidate& candidate : candidates) {
      std::optional<ForeignCheckpoint>& found = candidate.found;
      // A copy of a run that followed links has turned `latest` into a folder, which only repeats
      // another checkpoint.
      if (found && found->record && candidate.name == kLatestName) found.reset();
      if (!found || above_ + candidate.name == run_.pointer.target) continue;
      found->is_vague = !IsCalledSo(candidate);
      if (!Belongs(candidate, *found, with_state)) found.reset();
    }
  }

  const Location& root_;
  const std::string above_;
  const Names& names_;
  ForeignRun& run_;
};

}  // namespace

absl::Status SearchFolder(const Location& root, const std::string& above, const Names& names,
                          bool only_numbered, ForeignRun& run) {
  return FolderSearch(root, above, names, run).Run(only_numbered);
}

absl::StatusOr<bool> HasIndex(const Location& folder, const Names& names) {
  const auto completes = [](const std::string& name) {
    return MarksCheckpoint(name) && !(IsHuggingFaceWeights(name) && IsOneOfSeveral(name));
  };
  if (std::ranges::any_of(names, completes)) return true;
  return HasFilePerPart(folder, names);
}

}  // namespace shardkeep
