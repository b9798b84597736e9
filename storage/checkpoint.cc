#include "shardkeep/storage/checkpoint.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/ancestry.h"
#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/formats/hugging_face.h"
#include "shardkeep/storage/formats/native.h"
#include "shardkeep/storage/formats/parts.h"
#include "shardkeep/storage/formats/safetensors.h"
#include "shardkeep/storage/formats/torch_archive.h"
#include "shardkeep/storage/formats/torch_dcp.h"
#include "shardkeep/storage/formats/torch_files.h"
#include "shardkeep/storage/index.h"
#include "shardkeep/storage/run_survey.h"

namespace shardkeep {
namespace {

// Each takes two descriptors, and 1,024 is a common limit for a process.
constexpr size_t kMostOpenFiles = 64;

using Opened = absl::StatusOr<std::unique_ptr<Checkpoint>>;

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

// Stock DCP leaves index.pb behind when it overwrites a folder. Its .metadata is also there for a
// moment after a save of ours has committed, and is then the older file.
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

// Null if the folder has no index.pb. Listing a folder of many thousand files is slow, so this is
// tried first.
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
  if (IsFromRank(name)) return Checkpoint::Open(folder, Checkpoint::IfRun::kIgnore);
  if (LooksLikeSafetensors(start)) {
    return Foreign::Make("safetensors", folder, [&](Foreign& checkpoint) {
      return AddSafetensors(checkpoint, {name}, {});
    });
  }
  if (name == kIndexName || IsDcpMetadata(name) || name.ends_with(".distcp"))
    return Checkpoint::Open(folder, Checkpoint::IfRun::kIgnore);
  if (LooksLikeTorchArchive(start)) {
    if (Opened together = IsRankFile(name) ? nullptr : OpenWithSiblings(location);
        !together.ok() || *together != nullptr) {
      return together;
    }
    return Foreign::Make("torch", folder, [&](Foreign& checkpoint) {
      return IsRankFile(name) ? AddRankFiles(checkpoint, {name})
                              : AddWholeTorchFiles(checkpoint, {name}, {});
    });
  }
  SK_RETURN_IF_ERROR(RefuseLfsPointer(*file, location.path()));
  // Its reader says what is wrong with it, if it is no index.
  if (IsHuggingFaceWeights(name)) {
    return Foreign::Make("hf", folder,
                         [&](Foreign& checkpoint) { return AddHuggingFace(checkpoint, {name}); });
  }
  return absl::InvalidArgumentError(
      absl::StrCat(Quoted(location.path()), start.empty() ? " is empty, and so" : "",
                   " is neither a checkpoint folder nor a file of safetensors or torch.save"));
}

}  // namespace

// Null if the run has none. Only a Checkpointer falls back to an older one than the newest, since
// only it can tell its caller.
Opened Checkpoint::OpenNewest(const Location& root) {
  RunFolder run(root);
  SK_ASSIGN_OR_RETURN(const RunSurvey survey, RunSurvey::Of(run, RunSurvey::Role::kOwn));
  SK_ASSIGN_OR_RETURN(const std::optional<CheckpointInfo> newest, survey.Newest());
  SK_RETURN_IF_ERROR(RefuseIfNewerIsDamaged(survey.native(), newest));
  if (!newest) return nullptr;
  const Location member = MemberOf(root, newest->name);
  Opened opened = Open(member, IfRun::kIgnore);
  if (absl::IsNotFound(opened.status())) {
    return absl::AbortedError(Quoted(member.path()) + " was pruned while it was being read");
  }
  if (opened.ok()) (*opened)->summary_.member = member.path();
  return opened;
}

Opened Checkpoint::Open(const Location& location, IfRun if_run) {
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
    // A Checkpointer's saves come before what the folder held, and another trainer's after it.
    const bool is_own_run = std::ranges::any_of(names, IsRunEntry);
    const bool may_be_run = if_run != IfRun::kIgnore;
    if (may_be_run && is_own_run) opened = open_run(location);
    if (is_nothing(opened)) opened = OpenToolFolder(location, names);
    if (is_nothing(opened) && may_be_run && !is_own_run) opened = open_run(location);
    if (is_nothing(opened)) return NoCheckpointIn(location, names);
  }
  if (opened.ok() && (*opened)->summary_.name.empty()) {
    (*opened)->summary_.name = location.Normalized().Name();
  }
  return opened;
}

absl::Status Checkpoint::CheckUnchanged() {
  const std::scoped_lock lock(handles_mutex_);
  for (const auto& [file, handle] : handles_) {
    const std::string& version = summary_.files[file].version;
    // On NFS, a file that another client has removed has no version any more.
    const std::string now = version.empty() ? "" : handle->version();
    if (!now.empty() && now != version) return Replaced(PathOf(file));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<ReadFile>> Checkpoint::Handle(int file) {
  {
    const std::scoped_lock lock(handles_mutex_);
    if (const auto known = handles_.find(file); known != handles_.end()) return known->second;
  }
  if (summary_.files[file].derived) return OpenDerived();
  SK_ASSIGN_OR_RETURN(std::unique_ptr<ReadFile> opened,
                      OpenListed(summary_.folder / summary_.files[file].name));
  if (opened->size() != summary_.files[file].size) {
    return Blame(file,
                 absl::DataLossError(absl::StrCat("it has ", opened->size(), " bytes instead of ",
                                                  summary_.files[file].size)));
  }
  if (const std::string& version = summary_.files[file].version;
      !version.empty() && version != opened->version()) {
    return Replaced(PathOf(file));
  }
  return Keep(file, std::move(opened));
}

absl::StatusOr<std::unique_ptr<ReadFile>> Checkpoint::OpenListed(const Location& file) {
  auto opened = file.store().Open(file.path());
  if (absl::IsNotFound(opened.status()))
    return absl::DataLossError(Quoted(file.path()) + " is missing");
  return opened;
}

std::shared_ptr<ReadFile> Checkpoint::Keep(int file, std::shared_ptr<ReadFile> handle) {
  const std::scoped_lock lock(handles_mutex_);
  if (!handles_.contains(file)) {
    if (opened_.size() == kMostOpenFiles) {
      handles_.erase(opened_.front());
      opened_.pop_front();
    }
    handles_[file] = std::move(handle);
    opened_.push_back(file);
  }
  return handles_[file];
}

absl::Status Checkpoint::Blame(int file, const absl::Status& status) const {
  return absl::IsDataLoss(status) ? Within(Quoted(PathOf(file)) + " is damaged", status) : status;
}

absl::Status Checkpoint::BlameAny(int file, const absl::Status& status) const {
  const bool of_kind = absl::IsUnimplemented(status) || absl::IsInvalidArgument(status);
  return of_kind ? Within(Quoted(PathOf(file)), status) : Blame(file, status);
}

absl::Status Replaced(const std::string& path) {
  return absl::AbortedError(Quoted(path) + " was replaced while it was being read");
}

absl::Status RefuseLfsPointer(ReadFile& file, const std::string& path) {
  SK_ASSIGN_OR_RETURN(const std::string start,
                      ReadString(file, 0, std::min<int64_t>(file.size(), 32)));
  if (!start.starts_with("version https://git-lfs")) return absl::OkStatus();
  return absl::NotFoundError(Quoted(path) +
                             " is a Git LFS pointer, not the data. Run `git lfs pull`");
}

bool MarksCheckpoint(const std::string& name) {
  return name == kIndexName || IsHuggingFaceWeights(name) || IsDcpMetadata(name) ||
         IsRankFile(name);
}

}  // namespace shardkeep
