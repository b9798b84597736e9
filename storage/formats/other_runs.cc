#include "shardkeep/storage/formats/other_runs.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <span>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/ancestry.h"
#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/formats/hugging_face.h"
#include "shardkeep/storage/formats/parts.h"
#include "shardkeep/storage/formats/torch_files.h"
#include "shardkeep/storage/index.h"
#include "shardkeep/storage/parallel.h"
#include "shardkeep/storage/run_folder.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

constexpr int64_t kLargestPointer = 16 << 10;
constexpr int kOpenedAtOnce = 8;
// The files that the transformers Trainer and Accelerate write last, or nearly so.
constexpr std::initializer_list<const char*> kClosingFiles = {"trainer_state.json",
                                                              "random_states_0.pkl"};

bool HasName(const Names& names, const std::string& name) {
  return std::ranges::binary_search(names, name);
}

// A path that was written on another machine, or before the run was moved, counts by its name.
std::string OwnName(std::string_view path) {
  while (path.ends_with('/')) path.remove_suffix(1);
  if (path.starts_with('/') || path.find("..") == std::string_view::npos)
    path.remove_prefix(path.rfind('/') + 1);
  return std::string(path);
}

absl::StatusOr<std::string> FollowPointer(const Location& pointer, const Names& names) {
  const std::string& path = pointer.path();
  SK_ASSIGN_OR_RETURN(const auto file, pointer.store().Open(path));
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
  if (std::string name = OwnName(text); HasName(names, name)) return name;
  // Megatron's has only the number of iter_0001000.
  if (int64_t step = 0; absl::SimpleAtoi(text, &step)) {
    for (const std::string& name : names) {
      if (IsPlainName(name) && ProgressIn(name).value_or(Progress()).step == step) return name;
    }
  }
  return absl::DataLossError(
      text.empty() ? Quoted(path) + " is empty, and should name the newest checkpoint"
                   : absl::StrCat(Quoted(path), " names ", Shortened(Quoted(text), 300),
                                  ", which is not in its folder"));
}

// Whether a load of the folder would find a checkpoint whose save has got as far as its index.
absl::StatusOr<bool> HasIndex(const Location& folder, const Names& names) {
  const auto completes = [](const std::string& name) {
    return MarksCheckpoint(name) && !(IsHuggingFaceWeights(name) && IsOneOfSeveral(name));
  };
  if (std::ranges::any_of(names, completes)) return true;
  return IsOfParts(folder, names);
}

bool IsPieceOfSave(const std::string& name) {
  return name.ends_with(".distcp") || name.ends_with(kShardSuffix) || IsHuggingFaceWeights(name) ||
         IsSideFile(name);
}

OtherCheckpoint ByName(const Location& root, const std::string& name) {
  OtherCheckpoint other;
  other.info.name = name;
  other.info.format.clear();
  other.progress = ProgressIn((root / name).Normalized().Name()).value_or(Progress());
  if (!other.progress.step && !other.progress.epoch && absl::StrContains(name, "checkpoint-")) {
    other.progress.step = other.progress.ordinal;
  }
  other.info.label = other.label();
  return other;
}

OtherCheckpoint Faulty(OtherCheckpoint other, absl::Status fault) {
  other.info.condition = Condition::kDamaged;
  other.info.damage = std::string(fault.message());
  other.fault = std::move(fault);
  return other;
}

absl::Status ReadInto(const Location& location, OtherCheckpoint& other) {
  SK_ASSIGN_OR_RETURN(const FileInfo file, location.store().Stat(location.path()));
  other.written = file.time;
  other.info.time = file.time / 1'000'000'000;
  SK_ASSIGN_OR_RETURN(const auto checkpoint,
                      Checkpoint::Open(location, Checkpoint::IfRun::kIgnore));
  const Checkpoint::Summary& summary = checkpoint->summary();
  SK_ASSIGN_OR_RETURN(const SavedProgress saved, ProgressOf(*checkpoint));
  static_cast<SavedProgress&>(other) = saved;
  other.info.label = summary.run ? summary.run->label : saved.label();
  other.record = summary.run;
  other.info.format = summary.format;
  other.info.condition = Condition::kCommitted;
  for (const Checkpoint::File& stored : summary.stored_files()) other.info.bytes += stored.size;
  const std::string& damage = summary.catalog.habits.damaged_part;
  return damage.empty() ? absl::OkStatus() : absl::DataLossError(damage);
}

// Finds the checkpoints in one folder of a run.
class FolderSearch {
 public:
  // `above` is the folder's path from `root`: empty, or ending in a slash.
  FolderSearch(const Location& root, std::string above, const Names& names, OtherRun& run)
      : root_(root), above_(std::move(above)), names_(names), run_(run) {}

  // `only_numbered` is for a folder that is a checkpoint too, whose other files are its parts.
  absl::Status Run(bool only_numbered) {
    SK_RETURN_IF_ERROR(ReadPointers());
    std::vector<Candidate> candidates;
    for (const std::string& name : names_) {
      const bool is_sure = ProgressIn(name) || above_ + name == run_.pointer.target;
      const bool is_possible = !only_numbered &&
                               (IsTorchFileName(name) || IsCalledCheckpoint(name)) &&
                               !IsRankFile(name) && name != "checkpoint";
      if ((is_sure || is_possible) && !IsNeverResumed(name) && !IsSibling(name, names_) &&
          !links_.contains(name)) {
        candidates.push_back({name, is_sure});
      }
    }
    const int at_once = std::min(kOpenedAtOnce, RequestsAtOnce(root_.store()));
    SK_RETURN_IF_ERROR(InParallel(std::ssize(candidates), at_once,
                                  [&](int64_t i) { return Examine(candidates[i]); }));
    FindInterrupted(candidates);
    DropStrangers(candidates);
    for (Candidate& candidate : candidates) {
      if (candidate.found) run_.checkpoints.push_back(*std::move(candidate.found));
    }
    return absl::OkStatus();
  }

 private:
  struct Candidate {
    std::string name;
    // Whether its name or a pointer says that it is a checkpoint of the run.
    bool is_sure = false;
    Names inside;
    std::optional<OtherCheckpoint> found;
  };

  Location PathOf(const std::string& name) const { return root_ / (above_ + name); }

  // A text file counts before a link.
  absl::Status ReadPointers() {
    Store& store = root_.store();
    for (const std::string& name : names_) {
      if (!IsCalledLast(name)) continue;
      const Location path = PathOf(name);
      const absl::StatusOr<FileInfo> info = store.Stat(path.path());
      SK_RETURN_IF_ERROR(IgnoreAbsence(info.status()));
      if (IsPointerName(name) && info.ok() && !info->is_folder) {
        const absl::StatusOr<std::string> target = FollowPointer(path, names_);
        run_.pointer = {above_ + name, above_ + target.value_or(""), info->time, target.status()};
        continue;
      }
      // A link such as latest.log says nothing about checkpoints.
      if (!IsTorchFileName(name) && name != kLatestName && name != "last") continue;
      SK_ASSIGN_OR_RETURN(const std::string link, store.ReadLink(path.path()));
      if (IsRunEntry(link)) links_.insert(name);
      if (link.empty() || IsRunEntry(link)) continue;
      // A link that leads to another folder's file is a checkpoint like any other.
      const bool leads_here =
          HasName(names_, OwnName(link)) &&
          (!info.ok() || path.Resolved().path() == PathOf(OwnName(link)).Resolved().path());
      if (!leads_here && info.ok()) continue;
      links_.insert(name);
      if (!run_.pointer.file.empty()) continue;
      run_.pointer = {above_ + name, above_ + OwnName(link)};
      if (leads_here) continue;
      run_.pointer.fault = absl::DataLossError(
          absl::StrCat(Quoted(path.path()), " is a link to ", Quoted(link), ", which is missing"));
    }
    return absl::OkStatus();
  }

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
    OtherCheckpoint other = ExamineOther(root_, above_ + name);
    if (absl::IsUnavailable(other.fault)) return other.fault;
    // That is the error for contents of no known format.
    if (is_named_so || !absl::IsInvalidArgument(other.fault)) candidate.found = std::move(other);
    return absl::OkStatus();
  }

  absl::Status ExamineFolder(Candidate& candidate) const {
    const std::string name = above_ + candidate.name;
    const Location folder = root_ / name;
    SK_ASSIGN_OR_RETURN(candidate.inside, folder.store().List(folder.path()));
    const Names& inside = candidate.inside;
    SK_ASSIGN_OR_RETURN(const bool has_index, HasIndex(folder, inside));
    // Lightning writes meta.pt after the folder's other files.
    const bool lacks_meta = name.ends_with(".ckpt") && HasName(inside, ".metadata") &&
                            !HasName(inside, "meta.pt") && absl::StrContains(name, "=");
    if (has_index && !lacks_meta) {
      candidate.found = ExamineOther(root_, name);
      return absl::OkStatus();
    }
    SK_ASSIGN_OR_RETURN(Names data, FindLookalikes(folder, inside));
    std::erase_if(data, IsPieceOfSave);
    // A trainer that got as far as its closing file has put the weights somewhere.
    for (const char* closing : kClosingFiles) {
      if (HasName(inside, closing) && std::ranges::none_of(inside, IsHuggingFaceWeights))
        data.emplace_back(closing);
    }
    if (IsCalledOutput(candidate.name)) return absl::OkStatus();
    if (!data.empty() && !lacks_meta) {
      candidate.found = Faulty(
          ByName(root_, name),
          absl::UnimplementedError(absl::StrCat(
              Quoted(folder.path()),
              " holds a checkpoint in a layout that Shardkeep does not read (", Quoted(data[0]),
              "). Convert it with the trainer's own tool, or give a file of it")));
    } else if (std::ranges::any_of(inside, IsPieceOfSave)) {
      candidate.found = ByName(root_, name);
    }
    return absl::OkStatus();
  }

  // A folder of weights that lacks the file with which its neighbours end was cut off before that.
  static void FindInterrupted(std::vector<Candidate>& candidates) {
    const auto series = [](const std::string& name) {
      return name.substr(0, name.find_first_of("0123456789"));
    };
    for (const char* closing : kClosingFiles) {
      std::set<std::string> closed;
      for (const Candidate& candidate : candidates) {
        if (HasName(candidate.inside, closing)) closed.insert(series(candidate.name));
      }
      for (auto& [name, is_sure, inside, found] : candidates) {
        if (!found || !closed.contains(series(name)) || inside.empty() ||
            HasName(inside, closing) || HasName(inside, kIndexName)) {
          continue;
        }
        found->info.condition = Condition::kUnfinished;
        found->info.damage.clear();
        found->fault = absl::OkStatus();
      }
    }
  }

  // Data sets, tokenizers, samples and final weights may lie in a run folder too.
  void DropStrangers(std::vector<Candidate>& candidates) const {
    std::set<std::string> series;
    for (const auto& [name, is_sure, inside, found] : candidates) {
      if (found && found->has_state()) series.insert(WithoutDigits(name));
    }
    const bool is_only_for_them = !above_.empty() || root_.Normalized().Name() == "checkpoints";
    for (auto& [name, is_sure, inside, found] : candidates) {
      // A copy of the run that followed links has made a folder of `latest`.
      if (found && found->record && name == kLatestName) found.reset();
      if (!found || above_ + name == run_.pointer.target) continue;
      const bool is_called_so = is_sure || is_only_for_them || IsCalledCheckpoint(name);
      bool belongs = series.contains(WithoutDigits(name)) || found->has_optimizer;
      if (!belongs && !IsCalledOutput(name)) {
        belongs = is_sure || found->has_counter || IsCalledLast(name) ||
                  name.starts_with("checkpoint.") ||
                  (is_called_so && !found->fault.ok() && inside.empty());
      }
      // A Trainer's final model has its counters, and nothing to go on training from.
      if (!is_sure && !IsCalledLast(name) && !inside.empty() && !found->has_optimizer)
        belongs = false;
      found->is_vague = !is_called_so;
      if (!belongs) found.reset();
    }
  }

  const Location& root_;
  const std::string above_;
  const Names& names_;
  OtherRun& run_;
  std::set<std::string> links_;
};

// A Checkpointer's run in a subfolder stands for its newest checkpoint. False if it has none.
absl::StatusOr<bool> AddNativeRun(const Location& root, const std::string& above, OtherRun& run) {
  SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, RunFolder(root / above).List());
  const absl::StatusOr<std::optional<CheckpointInfo>> newest = NewestOf(all);
  const absl::Status fault = newest.ok() ? RefuseIfNewerIsDamaged(all, *newest) : newest.status();
  if (!fault.ok()) {
    run.checkpoints.push_back(Faulty(ByName(root, above), fault));
    return true;
  }
  const std::optional<CheckpointInfo>& info = *newest;
  if (info) run.checkpoints.push_back(ExamineOther(root, above + info->name));
  return info.has_value();
}

// Searches the subfolders in which trainers keep a run. `above` is as for FolderSearch.
absl::Status SearchBelow(const Location& root, const std::string& above, const Names& names,
                         std::optional<int64_t> job, OtherRun& run) {
  for (const std::string& name : names) {
    int64_t version = 0;
    const bool is_version =
        !job && name.starts_with("version_") && absl::SimpleAtoi(name.substr(8), &version);
    const bool is_run = name == "checkpoints" || name == "checkpoint";
    if (!is_run && !is_version && !(above.empty() && name == "lightning_logs")) continue;
    const std::string path = above + name + "/";
    SK_ASSIGN_OR_RETURN(Names inside, NamesIn(root / (above + name)));
    if (!is_run) {
      SK_RETURN_IF_ERROR(
          SearchBelow(root, path, inside, is_version ? std::optional(version) : std::nullopt, run));
      continue;
    }
    const size_t before = run.checkpoints.size();
    bool is_native = std::erase_if(inside, IsRunEntry) > 0;
    if (is_native) {
      SK_ASSIGN_OR_RETURN(is_native, AddNativeRun(root, path, run));
    }
    if (!is_native) SK_RETURN_IF_ERROR(FolderSearch(root, path, inside, run).Run(false));
    for (OtherCheckpoint& other : std::span(run.checkpoints).subspan(before)) other.job = job;
  }
  return absl::OkStatus();
}

// Only checkpoints that are equally far on need their tensors to be sampled.
void SampleTies(const Location& root, std::vector<OtherCheckpoint>& checkpoints) {
  for (OtherCheckpoint& other : checkpoints) {
    const auto ties = [&](const OtherCheckpoint& twin) {
      return &twin != &other &&
             (twin.progress.step == other.progress.step ||
              (twin.progress.epoch && twin.progress.epoch == other.progress.epoch &&
               WithoutDigits(twin.info.name) != WithoutDigits(other.info.name)) ||
              (twin.optimizer_steps && twin.optimizer_steps == other.optimizer_steps));
    };
    if (other.info.condition != Condition::kCommitted || std::ranges::none_of(checkpoints, ties)) {
      continue;
    }
    const auto opened = Checkpoint::Open(root / other.info.name, Checkpoint::IfRun::kIgnore);
    if (!opened.ok()) continue;
    if (const absl::StatusOr<uint64_t> likeness = LikenessOf(**opened); likeness.ok()) {
      other.likeness = *likeness;
    }
  }
}

}  // namespace

OtherCheckpoint ExamineOther(const Location& root, const std::string& name) {
  OtherCheckpoint other = ByName(root, name);
  absl::Status status = ReadInto(MemberOf(root, name), other);
  return status.ok() ? other : Faulty(std::move(other), std::move(status));
}

absl::StatusOr<OtherRun> FindOtherRun(const Location& root, const Names& names) {
  OtherRun run;
  // Weights alone, even with a Trainer's trainer_state.json, are its final model or a base model.
  const auto is_state = [](const std::string& name) {
    return MarksCheckpoint(name) && !IsHuggingFaceWeights(name);
  };
  SK_ASSIGN_OR_RETURN(bool is_checkpoint, IsOfParts(root, names));
  is_checkpoint |= std::ranges::any_of(names, is_state) ||
                   (std::ranges::any_of(names, IsHuggingFaceWeights) && HasTrainerState(names));
  if (is_checkpoint) run.checkpoints.push_back(ExamineOther(root, kRunItself));
  if (HasName(names, kIndexName)) return run;
  SK_RETURN_IF_ERROR(SearchBelow(root, "", names, std::nullopt, run));
  SK_RETURN_IF_ERROR(FolderSearch(root, "", names, run).Run(is_checkpoint));
  // Of two that are the same, the one with a number in its name will not be written again.
  std::ranges::sort(run.checkpoints, {}, [](const OtherCheckpoint& other) {
    return std::tuple(other.progress.step, other.progress.epoch, other.job, other.progress.ordinal,
                      !absl::StrContains(other.info.name, "best"), !IsCalledLast(other.info.name),
                      other.info.name);
  });
  SampleTies(root, run.checkpoints);
  return run;
}

absl::StatusOr<bool> LooksLikeOtherRun(const Location& folder, const Names& names) {
  for (const std::string& name : names) {
    if (IsPointerName(name) && name != kLatestName) return true;
    if (IsNeverResumed(name) || (!ProgressIn(name) && !name.starts_with("latest."))) continue;
    if (IsTorchFileName(name)) return true;
    SK_ASSIGN_OR_RETURN(const Names inside, NamesIn(folder / name));
    SK_ASSIGN_OR_RETURN(const bool has_index, HasIndex(folder / name, inside));
    if (has_index) return true;
  }
  return false;
}

}  // namespace shardkeep
