#include "shardkeep/storage/native/commit.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/parallel.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {

absl::Status Occupied(const Location& folder, const std::string& name) {
  return absl::AlreadyExistsError(absl::StrCat(Quoted(folder.path()),
                                               " already holds a checkpoint (", Printable(name),
                                               "). Choose another path, or ask to overwrite it"));
}

absl::Status CheckVisible(const Location& file, int64_t size, uint64_t save_id, int writer) {
  constexpr int kMostLooks = 3;
  const Location folder = file.Parent();
  const std::string& path = file.path();
  // Opening, unlike stat, makes an NFS client ask the server for the size.
  auto opened = folder.store().Open(path);
  const auto is_whole = [&] { return opened.ok() && (*opened)->size() == size; };
  // Another program's listing can put an old size back into this machine's cache.
  for (int looks = 0; looks < kMostLooks && IgnoreAbsence(opened.status()).ok() && !is_whole();
       ++looks) {
    opened = nullptr;
    SK_RETURN_IF_ERROR(IgnoreAbsence(folder.store().Refresh(path)));
    opened = folder.store().Open(path);
  }
  SK_RETURN_IF_ERROR(IgnoreAbsence(opened.status()));
  if (is_whole()) return absl::OkStatus();
  if (absl::IsNotFound(folder.store().Stat(FileOfSave(folder, save_id, kTicketSuffix)).status())) {
    return TicketLost(folder);
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "rank 0 cannot see ", opened.ok() ? "all of " : "", Quoted(path), ", which rank ", writer,
      " wrote. The path must lead to the same shared folder on every rank"));
}

std::string FileOfSave(const Location& folder, uint64_t save_id, const char* suffix) {
  return (folder / (IdText(save_id) + suffix)).path();
}

std::optional<uint64_t> SaveOf(std::string_view name) {
  const std::optional<uint64_t> id = ParseId(name.substr(0, kIdLength));
  if (!id) return std::nullopt;
  name.remove_prefix(kIdLength);
  if (name == kTicketSuffix || name == kTombstoneSuffix || name == kLinkSuffix) return id;
  if (!name.ends_with(kShardSuffix)) return std::nullopt;
  name.remove_suffix(std::string_view(kShardSuffix).size());
  const bool is_shard = std::ranges::count(name, '-') == 2 && std::ranges::all_of(name, [](char c) {
                          return c == '-' || absl::ascii_isdigit(c);
                        });
  return is_shard ? id : std::nullopt;
}

std::set<uint64_t> SavesIn(const std::vector<std::string>& names) {
  std::set<uint64_t> saves;
  for (const std::string& name : names) {
    if (const std::optional<uint64_t> id = SaveOf(name)) saves.insert(*id);
  }
  return saves;
}

absl::Status RemoveFiles(const Location& folder, const std::vector<std::string>& names) {
  return InParallel(std::ssize(names), RequestsAtOnce(folder.store()),
                    [&](int64_t i) { return folder.store().Remove((folder / names[i]).path()); });
}

absl::Status IssueTicket(const Location& folder, uint64_t save_id) {
  SK_RETURN_IF_ERROR(folder.store().Issue(FileOfSave(folder, save_id, kTicketSuffix),
                                          (folder / kIndexName).path()));
  // No crash may leave shard files without their ticket.
  return folder.store().Sync(folder.path());
}

absl::Status TicketLost(const Location& folder) {
  return LostToRival("the unfinished files in " + Quoted(folder.path()) +
                     " were cleared away before the save could commit");
}

absl::Status PublishIndex(const Location& folder, const Index& index, IfExists if_exists) {
  const absl::Status status =
      folder.store().Publish(FileOfSave(folder, index.save_id, kTicketSuffix),
                             (folder / kIndexName).path(), EncodeIndex(index), if_exists);
  if (absl::IsAlreadyExists(status)) return Occupied(folder, kIndexName);
  return absl::IsNotFound(status) ? TicketLost(folder) : status;
}

absl::Status Discard(const Location& folder, uint64_t save_id, Tombstone tombstone) {
  Store& store = folder.store();
  const std::string marker = FileOfSave(folder, save_id, kTombstoneSuffix);
  SK_RETURN_IF_ERROR(
      IgnoreAbsence(store.Retire(FileOfSave(folder, save_id, kTicketSuffix), marker)));
  const absl::Status fenced = store.Stat(marker).status();
  SK_RETURN_IF_ERROR(IgnoreAbsence(fenced));

  // Files are removed only if the folder shows that they are litter: it has their tombstone, or the
  // index of another save.
  const absl::StatusOr<Index> index = ReadIndex(folder);
  if (!fenced.ok() && (absl::IsNotFound(index.status()) || absl::IsDataLoss(index.status()))) {
    return absl::OkStatus();
  }
  SK_RETURN_IF_ERROR(IgnoreAbsence(index.status()));
  // A save that publishes with a hard link, or in an object store, has both an index and a ticket
  // for a moment.
  if (index.ok() && index->save_id == save_id) return store.Remove(marker);

  // Sync first, so that a crash cannot undo the tombstone or the other index once a file is gone.
  SK_RETURN_IF_ERROR(store.Sync(folder.path()));
  // Uploads are aborted first, since one that ends after the listing would leave a file. The
  // permission to abort may be lacking, so a failure is returned only after the files are removed.
  absl::Status aborted = store.AbortUploads(
      folder.path(), [&](const std::string& name) { return SaveOf(name) == save_id; });
  SK_ASSIGN_OR_RETURN(std::vector<std::string> names, store.List(folder.path()));
  std::erase_if(names, [&](const std::string& name) {
    return SaveOf(name) != save_id || name.ends_with(kTombstoneSuffix);
  });
  SK_RETURN_IF_ERROR(RemoveFiles(folder, names));
  if (fenced.ok() && tombstone == Tombstone::kRemove) {
    // Sync first, so that a crash cannot bring a file back once the tombstone is gone.
    SK_RETURN_IF_ERROR(store.Sync(folder.path()));
    SK_RETURN_IF_ERROR(store.Remove(marker));
  }
  return aborted;
}

absl::Status Withdraw(const Location& folder, uint64_t save_id, Tombstone tombstone) {
  const auto names = folder.store().List(folder.path());
  if (names.ok() && SavesIn(*names).contains(save_id) &&
      std::ranges::count(*names, kIndexName) == 0) {
    // If the tombstone cannot be made, Discard removes less, but nothing wrongly.
    folder.store().Touch(FileOfSave(folder, save_id, kTombstoneSuffix)).IgnoreError();
  }
  return Discard(folder, save_id, tombstone);
}

}  // namespace shardkeep
