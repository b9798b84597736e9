#include "shardkeep/storage/run/open_checkpoint.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/folders/trainer_parts.h"
#include "shardkeep/storage/foreign/hugging_face/folder_reader.h"
#include "shardkeep/storage/foreign/hugging_face/safetensors_reader.h"
#include "shardkeep/storage/foreign/torch/archive.h"
#include "shardkeep/storage/foreign/torch/dcp_reader.h"
#include "shardkeep/storage/foreign/torch/file_reader.h"
#include "shardkeep/storage/native/index.h"
#include "shardkeep/storage/native/native_reader.h"
#include "shardkeep/storage/run/ancestry.h"
#include "shardkeep/storage/run/run_survey.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

using Opened = absl::StatusOr<std::unique_ptr<CheckpointReader>>;

absl::Status NoCheckpointIn(const Location& folder, const std::vector<std::string>& names) {
  const auto has = [&](const char* suffix) {
    return std::ranges::any_of(names,
                               [&](const std::string& file) { return file.ends_with(suffix); });
  };
  if (std::ranges::any_of(names, IsRunEntry)) {
    return absl::NotFoundError("the run " + Quoted(folder.path()) + " has no finished checkpoint");
  }
  if (has(".distcp")) {
    return absl::NotFoundError(absl::StrCat(
        Quoted(folder.path()), " has DCP's data files but no .metadata, so a save is unfinished, ",
        "or a copy has left out hidden files"));
  }
  return absl::NotFoundError(absl::StrCat(
      "there is no checkpoint in ", Quoted(folder.path()),
      has(kShardSuffix) ? ": it has shard files but no index.pb, so a save or a copy is unfinished"
                        : ""));
}

// Returns whether DCP has overwritten the folder's native checkpoint, which leaves index.pb behind.
// A real .metadata is also there for a moment after a native save has committed, but is then the
// older file.
absl::StatusOr<bool> HasDcpSavedSince(const Location& folder) {
  Store& store = folder.store();
  const absl::StatusOr<FileInfo> metadata = store.Stat((folder / kMetadataName).path());
  SK_RETURN_IF_ERROR(IgnoreAbsence(metadata.status()));
  if (!metadata.ok() || metadata->size == std::ssize(kDcpStandIn)) return false;
  SK_ASSIGN_OR_RETURN(const FileInfo index, store.Stat((folder / kIndexName).path()));
  if (index.time != 0) return metadata->time > index.time;
  return absl::FailedPreconditionError(
      absl::StrCat("both Shardkeep and DCP have saved to ", Quoted(folder.path()),
                   ". Remove index.pb or .metadata, whichever is older"));
}

// Opens a native checkpoint. Returns null if the folder has no index.pb, or DCP has saved there
// since. Listing a folder of many thousand files is slow, so this function is tried first.
Opened OpenIfNative(const Location& folder) {
  const absl::StatusOr<Index> index = ReadIndex(folder);
  if (index.ok() && index->as_dcp) {
    SK_ASSIGN_OR_RETURN(const bool is_stale, HasDcpSavedSince(folder));
    if (is_stale) return nullptr;
  }
  if (index.ok()) return OpenNative(folder, *index);
  SK_RETURN_IF_ERROR(IgnoreAbsence(index.status()));
  return nullptr;
}

Opened OpenLoneFile(const Location& location) {
  const std::string name = location.Name();
  SK_RETURN_IF_ERROR(location.store().Refresh(location.path()));
  SK_ASSIGN_OR_RETURN(const auto file, location.store().Open(location.path()));
  SK_ASSIGN_OR_RETURN(const std::string start,
                      ReadString(*file, 0, std::min<int64_t>(file->size(), 64)));
  const Location folder = location.Parent();
  if (IsFromRank(name)) return OpenCheckpoint(folder, IfRun::kIgnore);
  if (LooksLikeSafetensors(start)) {
    return ForeignReader::Make("safetensors", folder, [&](ForeignReader& checkpoint) {
      return AddSafetensors(checkpoint, {name}, {});
    });
  }
  if (name == kIndexName || IsDcpMetadata(name) || name.ends_with(".distcp"))
    return OpenCheckpoint(folder, IfRun::kIgnore);
  if (LooksLikeTorchArchive(start)) {
    if (Opened together = IsRankFile(name) ? nullptr : OpenWithSiblings(location);
        !together.ok() || *together != nullptr) {
      return together;
    }
    return ForeignReader::Make("torch", folder, [&](ForeignReader& checkpoint) {
      return IsRankFile(name) ? AddRankFiles(checkpoint, {name})
                              : AddWholeTorchFiles(checkpoint, {name}, {});
    });
  }
  SK_RETURN_IF_ERROR(RefuseLfsPointer(*file, location.path()));
  // The file may be the JSON index of sharded weights. If it is not, the reader says what is wrong
  // with it.
  if (IsHuggingFaceWeights(name)) {
    return ForeignReader::Make("hf", folder, [&](ForeignReader& checkpoint) {
      return AddHuggingFace(checkpoint, {name});
    });
  }
  return absl::InvalidArgumentError(
      absl::StrCat(Quoted(location.path()), start.empty() ? " is empty, and so" : "",
                   " is neither a checkpoint folder nor a file of safetensors or torch.save"));
}

// Opens the newest checkpoint of a run, or returns null if the run has none. A damaged newest
// checkpoint is an error: only a Checkpointer falls back to an older one, since only it can tell
// its caller.
Opened OpenNewest(const Location& root) {
  RunFolder run(root);
  SK_ASSIGN_OR_RETURN(const RunSurvey survey, RunSurvey::Of(run, RunSurvey::Role::kOwn));
  SK_ASSIGN_OR_RETURN(const std::optional<CheckpointInfo> newest, survey.Newest());
  SK_RETURN_IF_ERROR(RefuseIfNewerIsDamaged(survey.native(), newest));
  if (!newest) return nullptr;
  const Location member = MemberOf(root, newest->name);
  Opened opened = OpenCheckpoint(member, IfRun::kIgnore);
  if (absl::IsNotFound(opened.status())) {
    return absl::AbortedError(Quoted(member.path()) + " was pruned while it was being read");
  }
  if (opened.ok()) (*opened)->mutable_summary().member = member.path();
  return opened;
}

}  // namespace

Opened OpenCheckpoint(const Location& location, IfRun if_run) {
  SK_RETURN_IF_ERROR(location.Validate());
  const auto open_run = [&](const Location& root) {
    return if_run == IfRun::kRefuse ? absl::NotFoundError("") : OpenNewest(root);
  };
  const auto is_nothing = [](const Opened& opened) { return opened.ok() && *opened == nullptr; };
  if (if_run != IfRun::kIgnore) {
    SK_ASSIGN_OR_RETURN(const std::optional<Location> root, RunBehindLatest(location));
    if (Opened newest = root ? open_run(*root) : nullptr; !is_nothing(newest)) return newest;
  }
  const absl::StatusOr<FileInfo> info = location.store().Stat(location.path());
  if (absl::IsNotFound(info.status())) {
    SK_RETURN_IF_ERROR(location.store().Require(Need::kCurrentListings, location.path()));
    return absl::NotFoundError(absl::StrCat("there is no checkpoint at ", Quoted(location.path()),
                                            ": the path does not exist"));
  }
  if (!info.ok()) return info.status();
  if (!info->is_folder && location.Name().empty()) {
    return absl::InvalidArgumentError(Quoted(location.path()) + " ends in a slash, but is a file");
  }
  Opened opened = info->is_folder ? OpenIfNative(location) : OpenLoneFile(location);
  if (is_nothing(opened)) {
    SK_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                        location.store().List(location.path()));
    // The order of preference is a Checkpointer's saves, then a checkpoint that the folder itself
    // is, then another trainer's run.
    const bool is_own_run = std::ranges::any_of(names, IsRunEntry);
    const bool may_be_run = if_run != IfRun::kIgnore;
    if (may_be_run && is_own_run) opened = open_run(location);
    if (is_nothing(opened)) opened = OpenToolFolder(location, names);
    if (is_nothing(opened) && may_be_run && !is_own_run) opened = open_run(location);
    if (is_nothing(opened)) return NoCheckpointIn(location, names);
  }
  if (opened.ok() && (*opened)->summary().name.empty()) {
    (*opened)->mutable_summary().name = location.Normalized().Name();
  }
  return opened;
}

}  // namespace shardkeep
