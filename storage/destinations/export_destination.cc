#include "shardkeep/storage/destinations/export_destination.h"

#include <algorithm>
#include <climits>
#include <regex>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/assets.h"
#include "shardkeep/storage/foreign/deepspeed/tag_folder.h"
#include "shardkeep/storage/foreign/export_layout.h"
#include "shardkeep/storage/foreign/folders/trainer_parts.h"
#include "shardkeep/storage/foreign/foreign_reader.h"
#include "shardkeep/storage/foreign/hugging_face/folder_reader.h"
#include "shardkeep/storage/foreign/torch/dcp_reader.h"
#include "shardkeep/storage/foreign/torch/file_reader.h"
#include "shardkeep/storage/run/run_folder.h"

namespace shardkeep {
namespace {

using Names = std::vector<std::string>;

constexpr char kHidden[] = ".shardkeep-";
constexpr char kDraftSuffix[] = ".draft";
// The suffix of a folder that is being swapped. Such a folder may hold the user's own files, so no
// other job clears it.
constexpr char kSwappedSuffix[] = ".swapped";
constexpr char kMoveBack[] = "It may hold files of your own: move those back, and delete the rest";
constexpr char kHiddenFilesLeft[] = "hidden files were left behind";
constexpr int kMostLinks = 40;

bool IsDraft(const std::string& name) {
  return name.starts_with(kHidden) && name.ends_with(kDraftSuffix);
}

// Returns whether a reader would take a folder for a checkpoint once it has a file of this name.
bool CompletesExport(const std::string& name) {
  return name == kMetadataName || name == "model.safetensors" || name.ends_with(".index.json");
}

// Returns whether `name` is one of several data files, such as model-00001-of-00002.safetensors,
// which are no checkpoint without the file that completes them.
bool IsPiece(const std::string& name) {
  static const auto& pattern =
      *new std::regex(R"(__\d+_\d+\.distcp|(pytorch_)?model-\d+-of-\d+\.(safetensors|bin))");
  return name.size() <= NAME_MAX && std::regex_match(name, pattern);
}

// Returns whether `name` is a file of an earlier checkpoint, which an export must not leave beside
// itself. Neither an adapter nor model-ema.safetensors counts, since neither is part of the model.
bool IsReplaced(const std::string& name) {
  for (const std::string model : {"model.safetensors", "pytorch_model.bin"}) {
    if (name == model || name == model + ".index.json") return true;
  }
  return name == kIndexName || SaveOf(name) || IsDcpMetadata(name) || IsFromRank(name) ||
         IsPiece(name);
}

// Returns whether a folder with these names holds no checkpoint, though it may hold data files of
// an interrupted export.
bool HasOnlyPieces(const Names& names) {
  return std::ranges::all_of(
      names, [](const std::string& name) { return !IsReplaced(name) || IsPiece(name); });
}

// Returns the path by which a folder can be renamed: not through a link to it, and ending in its
// name.
absl::StatusOr<Location> OwnPathOf(Location folder) {
  for (int links = 0; links < kMostLinks; ++links) {
    folder = folder.Normalized();
    const absl::StatusOr<std::string> link = folder.store().ReadLink(folder.path());
    SK_RETURN_IF_ERROR(IgnoreAbsence(link.status()));
    if (!link.ok() || link->empty()) return folder;
    folder = link->starts_with('/') ? folder.At(*link) : folder.Parent() / *link;
  }
  return absl::InvalidArgumentError(Quoted(folder.path()) + " is a loop of symbolic links");
}

absl::Status Taken(const Location& target) {
  return absl::AlreadyExistsError(Quoted(target.path()) +
                                  " already exists. Choose another path, or ask to overwrite it");
}

absl::Status CannotSwap(const Location& target, const std::string& reason) {
  return Tagged(absl::UnimplementedError(Quoted(target.path()) + " cannot be overwritten safely: " +
                                         reason + ". Choose another path, or remove it first"),
                kCannotSwapTag);
}

// Removes a draft folder. The ticket goes first, so that the draft cannot be published half
// removed.
absl::Status RemoveDraft(const Location& draft) {
  Store& store = draft.store();
  const absl::StatusOr<Names> names = store.List(draft.path());
  SK_RETURN_IF_ERROR(IgnoreAbsence(names.status()));
  for (const bool tickets : {true, false}) {
    Names some = names.value_or(Names());
    std::erase_if(
        some, [&](const std::string& name) { return name.ends_with(kTicketSuffix) != tickets; });
    SK_RETURN_IF_ERROR(RemoveFiles(draft, some));
  }
  SK_RETURN_IF_ERROR(store.RemoveFolder(draft.path()));
  return store.AbortUploads(draft.path(), [](const std::string& /*name*/) { return true; });
}

class ExportDestination final : public Destination {
 public:
  ExportDestination(Location target, Arrival arrival, bool overwrite)
      : target_(std::move(target)),
        store_(target_.store()),
        arrival_(arrival),
        if_exists_(overwrite ? IfExists::kReplace : IfExists::kFail) {}

  // Terms and Check have nothing to do: the ranks have agreed on the export's arguments already,
  // and ChooseArrival has checked the target.
  absl::StatusOr<NamedValues> Terms() const override { return NamedValues(); }
  absl::Status Check() override { return absl::OkStatus(); }

  Location Folder(uint64_t save_id) const override {
    return Hidden(arrival_ == Arrival::kIntoFolder ? target_ : target_.Parent(), save_id,
                  kDraftSuffix);
  }

  absl::Status Open(uint64_t save_id, Warnings& warnings) override {
    if (arrival_ != Arrival::kIntoFolder) ClearEarlier(target_.Parent(), warnings);
    if (arrival_ == Arrival::kIntoFolder || arrival_ == Arrival::kSwap)
      ClearEarlier(target_, warnings);
    if (arrival_ == Arrival::kIntoFolder && if_exists_ == IfExists::kReplace) {
      SK_RETURN_IF_ERROR(ClearPieces());
    }
    SK_RETURN_IF_ERROR(store_.Touch(FileOfSave(Folder(save_id), save_id, kTicketSuffix)));
    if (arrival_ != Arrival::kSwap) return absl::OkStatus();
    store_.InheritAccess(Folder(save_id).path(), target_.path());
    return TrySwap(save_id);
  }

  std::string Predecessor() const override {
    if (arrival_ == Arrival::kFile) return if_exists_ == IfExists::kReplace ? target_.path() : "";
    if (arrival_ != Arrival::kSwap) return "";
    const Names names = store_.List(target_.path()).value_or(Names());
    const auto weights = std::ranges::find_if(names, IsReplaced);
    return weights == names.end() ? "" : (target_ / *weights).path();
  }

  absl::Status Commit(Index& index, Warnings& warnings) override {
    absl::Status status = Move(index.save_id, warnings);
    if (absl::IsAlreadyExists(status)) return Taken(target_);
    if (absl::IsNotFound(status)) return TicketLost(Folder(index.save_id));
    if (status.ok())
      WarnIfError(store_.RemoveFolder(Folder(index.save_id).path()), kHiddenFilesLeft, warnings);
    return status;
  }

  void Abandon(uint64_t save_id) override { RemoveDraft(Folder(save_id)).IgnoreError(); }

 private:
  // Returns the start of the names of this target's hidden folders. It has a hash of the target's
  // name, since that name may already be as long as a name can be.
  std::string Stem() const { return absl::StrCat(kHidden, IdText(Checksum(target_.Name())), "-"); }

  Location Hidden(const Location& folder, uint64_t save_id, const char* suffix) const {
    return folder / absl::StrCat(Stem(), IdText(save_id), suffix);
  }

  // Removes the drafts that earlier exports to the same target left in `folder`.
  void ClearEarlier(const Location& folder, Warnings& warnings) const {
    const absl::StatusOr<Names> names = store_.List(folder.path());
    WarnIfError(IgnoreAbsence(names.status()), kHiddenFilesLeft, warnings);
    for (const std::string& name : names.value_or(Names())) {
      if (!name.starts_with(Stem())) continue;
      if (!IsDraft(name)) {
        warnings.push_back(Quoted((folder / name).path()) +
                           " is left from an interrupted overwrite. " + kMoveBack);
        continue;
      }
      if (store_.HoldsObjects()) {
        WarnIfError(RemoveDraft(folder / name), kHiddenFilesLeft, warnings);
        WarnIfError(AbortCopies(folder), kHiddenFilesLeft, warnings);
        continue;
      }
      const Location fenced = Hidden(folder, RandomId(), kDraftSuffix);
      const absl::Status moved = store_.Rename((folder / name).path(), fenced.path());
      WarnIfError(moved.ok() ? RemoveDraft(fenced) : IgnoreAbsence(moved), kHiddenFilesLeft,
                  warnings);
    }
  }

  // Aborts the uploads by which an earlier export was moving its files into `folder`.
  absl::Status AbortCopies(const Location& folder) const {
    return store_.AbortUploads(folder.path(), [&](const std::string& name) {
      return arrival_ == Arrival::kFile
                 ? name == target_.Name()
                 : StaysInFolder(name) && (IsReplaced(name) || IsAsset(name));
    });
  }

  absl::Status ClearPieces() const {
    absl::StatusOr<Names> names = store_.List(target_.path());
    if (!names.ok()) return IgnoreAbsence(names.status());
    if (!HasOnlyPieces(*names)) return Taken(target_);
    std::erase_if(*names, std::not_fn(IsPiece));
    return RemoveFiles(target_, *names);
  }

  // Swaps two files in the draft, so that a store that cannot swap is refused before any data is
  // written.
  absl::Status TrySwap(uint64_t save_id) const {
    const std::string other = FileOfSave(Folder(save_id), save_id, kLinkSuffix);
    SK_RETURN_IF_ERROR(store_.Touch(other));
    const absl::Status swapped =
        store_.Swap(other, FileOfSave(Folder(save_id), save_id, kTicketSuffix));
    if (absl::IsUnimplemented(swapped)) return CannotSwap(target_, std::string(swapped.message()));
    SK_RETURN_IF_ERROR(swapped);
    return store_.Remove(other);
  }

  absl::Status Move(uint64_t save_id, Warnings& warnings) const {
    const Location draft = Folder(save_id);
    const std::string ticket = FileOfSave(draft, save_id, kTicketSuffix);
    // The listing is complete if the ticket is still there after it, since RemoveDraft takes the
    // ticket first.
    SK_ASSIGN_OR_RETURN(Names names, store_.List(draft.path()));
    std::erase(names, draft.At(ticket).Name());
    SK_RETURN_IF_ERROR(store_.Stat(ticket).status());
    SK_RETURN_IF_ERROR(store_.Remove(ticket));
    if (arrival_ == Arrival::kFile) {
      return store_.Place((draft / kOnlyFile).path(), target_.path(), if_exists_);
    }
    SK_RETURN_IF_ERROR(store_.Sync(draft.path()));
    if (arrival_ == Arrival::kNewFolder)
      return store_.Place(draft.path(), target_.path(), IfExists::kFail);
    if (arrival_ == Arrival::kSwap) return Swap(save_id, names, warnings);
    std::ranges::stable_sort(names, {}, CompletesExport);
    for (const std::string& name : names) {
      // Weights are never replaced one by one, or two jobs could mix theirs.
      const IfExists if_exists = IsReplaced(name) ? IfExists::kFail : if_exists_;
      SK_RETURN_IF_ERROR(store_.Place((draft / name).path(), (target_ / name).path(), if_exists));
    }
    return absl::OkStatus();
  }

  absl::Status Swap(uint64_t save_id, const Names& written, Warnings& warnings) const {
    for (const std::string& name : written) {
      store_.InheritAccess((Folder(save_id) / name).path(), (target_ / name).path());
    }
    const Location aside = Hidden(target_.Parent(), save_id, kSwappedSuffix);
    SK_RETURN_IF_ERROR(store_.Place(Folder(save_id).path(), aside.path(), IfExists::kFail));
    if (absl::Status swapped = store_.Swap(aside.path(), target_.path()); !swapped.ok()) {
      // After a network error the swap may have happened, so `aside` may hold the old files and
      // must stay.
      if (!absl::IsUnavailable(swapped)) RemoveDraft(aside).IgnoreError();
      return absl::IsUnimplemented(swapped) ? CannotSwap(target_, std::string(swapped.message()))
                                            : swapped;
    }
    SK_RETURN_IF_ERROR(Within("the old files are now in " + Quoted(aside.path()),
                              store_.Sync(target_.Parent().path())));
    if (const absl::Status left = Dissolve(aside, written); !left.ok()) {
      warnings.push_back(absl::StrCat(Quoted(aside.path()), " was left behind: ", left.message(),
                                      ". ", kMoveBack));
    }
    return absl::OkStatus();
  }

  // Empties and removes the swapped-out folder `old`: deletes the replaced checkpoint's files and
  // those that the export has `written` anew, and moves the rest back into the target.
  absl::Status Dissolve(const Location& old, const Names& written) const {
    SK_ASSIGN_OR_RETURN(Names names, store_.List(old.path()));
    const auto goes = [&](const std::string& name) {
      return IsReplaced(name) || std::ranges::binary_search(written, name);
    };
    std::ranges::stable_sort(names, {}, goes);
    absl::Status status;
    for (const std::string& name : names) {
      const std::string path = (old / name).path();
      status.Update(goes(name) ? store_.Remove(path)
                               : store_.Place(path, (target_ / name).path(), IfExists::kFail));
    }
    status.Update(store_.RemoveFolder(old.path()));
    return status;
  }

  Location target_;
  Store& store_;
  Arrival arrival_;
  IfExists if_exists_;
};

}  // namespace

absl::StatusOr<Arrival> ChooseArrival(const Location& target, bool is_folder, bool overwrite) {
  SK_RETURN_IF_ERROR(RefuseRunMember(target));
  Store& store = target.store();
  const absl::StatusOr<FileInfo> info = store.Stat(target.path());
  SK_RETURN_IF_ERROR(IgnoreAbsence(info.status()));
  if (info.ok() ? info->is_folder != is_folder : !is_folder && target.Name().empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        Quoted(target.path()), is_folder ? " is a file, and this format is a folder"
                                         : " is a folder, and this format is one file"));
  }
  if (!info.ok() && !is_folder) return Arrival::kFile;
  if (!info.ok()) return store.HoldsObjects() ? Arrival::kIntoFolder : Arrival::kNewFolder;
  if (!is_folder) {
    // Open refuses what is no regular file, such as a device.
    absl::Status opened = store.Open(target.path()).status();
    if (absl::IsInvalidArgument(opened)) return opened;
    if (!overwrite) return Taken(target);
    return Arrival::kFile;
  }
  SK_ASSIGN_OR_RETURN(const Names names, store.List(target.path()));
  SK_RETURN_IF_ERROR(RefuseRun(target, names));
  if (!overwrite && !std::ranges::all_of(names, IsDraft)) return Taken(target);
  // A load would go on finding another trainer's checkpoint, whose files an export must not remove.
  SK_ASSIGN_OR_RETURN(const bool is_of_parts, HasFilePerPart(target, names));
  if (is_of_parts || std::ranges::any_of(names, IsRankFile) ||
      std::ranges::any_of(names, IsDeepSpeedFile)) {
    return CannotSwap(target, "it holds another trainer's checkpoint");
  }
  if (store.HoldsObjects()) {
    if (HasOnlyPieces(names)) return Arrival::kIntoFolder;
    return CannotSwap(target, "an object store cannot swap two folders");
  }
  // Data files beside a draft mean that an export was killed while it moved its files up, perhaps
  // on a file system that cannot swap.
  if (HasOnlyPieces(names) && std::ranges::any_of(names, IsDraft)) return Arrival::kIntoFolder;
  return std::ranges::any_of(names, IsReplaced) ? Arrival::kSwap : Arrival::kIntoFolder;
}

absl::StatusOr<std::unique_ptr<Destination>> AsExport(const Location& target, Arrival arrival,
                                                      bool overwrite) {
  // A link to a file is replaced and not followed, since it may lead into a cache that others
  // share.
  SK_ASSIGN_OR_RETURN(Location own, arrival == Arrival::kFile ? absl::StatusOr<Location>(target)
                                                              : OwnPathOf(target));
  return std::make_unique<ExportDestination>(std::move(own), arrival, overwrite);
}

}  // namespace shardkeep
