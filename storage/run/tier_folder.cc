#include "shardkeep/storage/run/tier_folder.h"

#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/proto/index.pb.h"
#include "shardkeep/storage/run/run_folder.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {

absl::StatusOr<TierMark> ReadTierMark(const Location& root) {
  constexpr int64_t kLargestMark = 64 << 20;
  const std::string path = (root / kTierMarkName).path();
  SK_RETURN_IF_ERROR(root.store().Refresh(path));
  SK_ASSIGN_OR_RETURN(const auto file, root.store().Open(path));
  SK_ASSIGN_OR_RETURN(const std::string bytes,
                      ReadString(*file, 0, std::min(file->size(), kLargestMark)));
  proto::TierMark mark;
  std::optional<RunRecord> record;
  if (mark.ParseFromString(bytes) && mark.checksum() == Checksum(mark.run())) {
    record = DecodeRunRecord(mark.run()).value_or(std::nullopt);
  }
  if (!record) return absl::DataLossError(Quoted(path) + " is damaged");
  return TierMark{*std::move(record), mark.folder(), mark.export_rules()};
}

absl::Status WriteTierMark(const Location& root, const TierMark& mark) {
  proto::TierMark out;
  out.set_run(EncodeRunRecord(mark.record));
  out.set_checksum(Checksum(out.run()));
  out.set_folder(mark.folder);
  out.set_export_rules(mark.export_rules);
  Store& store = root.store();
  const std::string path = (root / kTierMarkName).path();
  const std::string ticket = path + kTicketSuffix;
  SK_RETURN_IF_ERROR(store.Remove(ticket));
  SK_RETURN_IF_ERROR(store.Issue(ticket, path));
  return store.Publish(ticket, path, out.SerializeAsString(), IfExists::kReplace);
}

absl::StatusOr<std::string> TierFolder::NameFor(const Location& root) {
  SK_ASSIGN_OR_RETURN(const std::string spelling, root.Resolved().Spelling());
  return absl::StrCat("shardkeep-", ::geteuid(), "-", IdText(Checksum(spelling)));
}

absl::Status TierFolder::Make() const {
  Store& store = path_.store();
  SK_RETURN_IF_ERROR(store.MakePrivateFolder(local_.path()));
  SK_RETURN_IF_ERROR(store.MakePrivateFolder(path_.path()));
  return store.MakePrivate(path_.path());
}

absl::StatusOr<std::vector<CheckpointInfo>> TierFolder::List() const {
  SK_RETURN_IF_ERROR(IgnoreAbsence(path_.store().MakePrivate(path_.path())));
  SK_ASSIGN_OR_RETURN(std::vector<CheckpointInfo> all, RunFolder(path_).ListIfThere());
  std::erase_if(all, [](const CheckpointInfo& info) { return info.sequence == 0; });
  for (CheckpointInfo& info : all) {
    info.local = true;
    info.exported = path_.store().Stat((path_ / info.name / kExportMarkName).path()).ok();
  }
  return all;
}

absl::Status TierFolder::Publish(const std::string& name, const Index& index, bool pinned,
                                 bool exported) const {
  const Location folder = path_ / name;
  Store& store = folder.store();
  const auto mark = [&](const char* file) {
    SK_RETURN_IF_ERROR(store.Touch((folder / file).path()));
    return store.MakePrivate((folder / file).path());
  };
  if (pinned) SK_RETURN_IF_ERROR(mark(kPinName));
  if (exported) SK_RETURN_IF_ERROR(mark(kExportMarkName));
  SK_RETURN_IF_ERROR(IssueTicket(folder, index.save_id));
  SK_RETURN_IF_ERROR(store.MakePrivate(FileOfSave(folder, index.save_id, kTicketSuffix)));
  return PublishIndex(folder, index, IfExists::kReplace);
}

absl::Status TierFolder::Unpublish(const std::string& name) const {
  const Location folder = path_ / name;
  const std::string ticket = IdText(SaveOfEntry(name)) + kTicketSuffix;
  SK_RETURN_IF_ERROR(RemoveFiles(folder, {kIndexName, kPinName, kExportMarkName, ticket}));
  return folder.store().RemoveFolder(folder.path());
}

absl::Status TierFolder::Remove(const std::string& name) const {
  const Location entry = path_ / name;
  Store& store = entry.store();
  if (!IsRunEntry(name) || !store.ReadLink(entry.path()).value_or("").empty())
    return store.Remove(entry.path());
  const absl::StatusOr<std::vector<std::string>> names = store.List(entry.path());
  if (!names.ok()) return IgnoreAbsence(names.status());
  SK_RETURN_IF_ERROR(store.Remove((entry / kIndexName).path()));
  SK_RETURN_IF_ERROR(RemoveFiles(entry, *names));
  return store.RemoveFolder(entry.path());
}

absl::Status TierFolder::RemoveAllBut(const std::set<std::string>& kept) const {
  Store& store = path_.store();
  SK_RETURN_IF_ERROR(IgnoreAbsence(store.MakePrivate(path_.path())));
  const absl::StatusOr<std::vector<std::string>> names = store.List(path_.path());
  if (!names.ok()) return IgnoreAbsence(names.status());
  absl::Status status;
  for (const std::string& name : *names) {
    if (!kept.contains(name)) status.Update(Remove(name));
  }
  return status;
}

}  // namespace shardkeep
