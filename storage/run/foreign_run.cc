#include "shardkeep/storage/run/foreign_run.h"

#include <algorithm>
#include <span>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/foreign/folders/file_names.h"
#include "shardkeep/storage/foreign/folders/trainer_parts.h"
#include "shardkeep/storage/foreign/hugging_face/folder_reader.h"
#include "shardkeep/storage/native/index.h"
#include "shardkeep/storage/run/ancestry.h"
#include "shardkeep/storage/run/foreign_folder_search.h"
#include "shardkeep/storage/run/open_checkpoint.h"
#include "shardkeep/storage/run/run_folder.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

// Adds the newest checkpoint of a Checkpointer's run in the subfolder `above`, to stand for that
// run. Returns false if the subfolder has no such checkpoint.
absl::StatusOr<bool> AddNativeRun(const Location& root, const std::string& above, ForeignRun& run) {
  SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, RunFolder(root / above).List());
  const absl::StatusOr<std::optional<CheckpointInfo>> newest = NewestOf(all);
  const absl::Status fault = newest.ok() ? RefuseIfNewerIsDamaged(all, *newest) : newest.status();
  if (!fault.ok()) {
    run.checkpoints.push_back(Faulty(ForeignByName(root, above), fault));
    return true;
  }
  const std::optional<CheckpointInfo>& info = *newest;
  if (info) run.checkpoints.push_back(ExamineForeign(root, above + info->name));
  return info.has_value();
}

// Searches the subfolders in which trainers keep a run. `names` is the listing of the folder
// `above`, a path relative to `root` that is empty or ends in a slash. `job` is the N of an
// enclosing version_N.
absl::Status SearchBelow(const Location& root, const std::string& above, const Names& names,
                         std::optional<int64_t> job, ForeignRun& run) {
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
    if (!is_native) SK_RETURN_IF_ERROR(SearchFolder(root, path, inside, false, run));
    for (ForeignCheckpoint& other : std::span(run.checkpoints).subspan(before)) other.job = job;
  }
  return absl::OkStatus();
}

// Returns whether the counters and the names may leave open which of two checkpoints is the newer.
bool MayTie(const ForeignCheckpoint& a, const ForeignCheckpoint& b) {
  const auto agree = [](std::optional<int64_t> x, std::optional<int64_t> y) { return x && x == y; };
  const auto differ = [](std::optional<int64_t> x, std::optional<int64_t> y) {
    return x && y && x != y;
  };
  const auto are_one_series = [&] {
    return WithoutDigits(a.info.name) == WithoutDigits(b.info.name);
  };
  if (agree(a.progress.step, b.progress.step) || agree(a.optimizer_steps, b.optimizer_steps)) {
    return true;
  }
  if (agree(a.progress.epoch, b.progress.epoch) && !are_one_series()) return true;
  if (a.progress.step || b.progress.step || differ(a.progress.epoch, b.progress.epoch))
    return false;
  return !differ(a.progress.ordinal, b.progress.ordinal) || !are_one_series();
}

// Sets the `sample_hash` of each checkpoint that may tie with another. The others' tensors need not
// be sampled.
void SampleTies(const Location& root, std::vector<ForeignCheckpoint>& checkpoints) {
  for (ForeignCheckpoint& other : checkpoints) {
    const auto ties = [&](const ForeignCheckpoint& twin) {
      return &twin != &other && MayTie(twin, other);
    };
    if (other.info.condition != Condition::kCommitted || std::ranges::none_of(checkpoints, ties)) {
      continue;
    }
    const auto opened = OpenCheckpoint(root / other.info.name, IfRun::kIgnore);
    if (!opened.ok()) continue;
    if (const absl::StatusOr<uint64_t> sample_hash = SampleHashOf(**opened); sample_hash.ok()) {
      other.sample_hash = *sample_hash;
    }
  }
}

}  // namespace

absl::StatusOr<ForeignRun> FindForeignRun(const Location& root, const Names& names) {
  ForeignRun run;
  // The folder itself counts as a checkpoint only if it has training state. Weights alone, even
  // with a Trainer's trainer_state.json, are its final model or a base model.
  const auto is_state = [](const std::string& name) {
    return MarksCheckpoint(name) && !IsHuggingFaceWeights(name);
  };
  SK_ASSIGN_OR_RETURN(bool is_checkpoint, HasFilePerPart(root, names));
  is_checkpoint |= std::ranges::any_of(names, is_state) ||
                   (std::ranges::any_of(names, IsHuggingFaceWeights) && HasTrainerState(names));
  if (is_checkpoint) run.checkpoints.push_back(ExamineForeign(root, kRunItself));
  if (Lists(names, kIndexName)) return run;
  SK_RETURN_IF_ERROR(SearchBelow(root, "", names, std::nullopt, run));
  SK_RETURN_IF_ERROR(SearchFolder(root, "", names, is_checkpoint, run));
  // Of two checkpoints with the same progress, the one called "best" or "last" sorts first. The
  // other is preferred, since a name with a number will not be written again.
  std::ranges::sort(run.checkpoints, {}, [](const ForeignCheckpoint& other) {
    return std::tuple(other.progress.step, other.progress.epoch, other.job, other.progress.ordinal,
                      !absl::StrContains(other.info.name, "best"), !IsCalledLast(other.info.name),
                      other.info.name);
  });
  SampleTies(root, run.checkpoints);
  return run;
}

absl::StatusOr<bool> LooksLikeForeignRun(const Location& folder, const Names& names) {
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
