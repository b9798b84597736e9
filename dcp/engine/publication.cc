#include "shardkeep/dcp/engine/publication.h"

#include <algorithm>

#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/commit.h"
#include "shardkeep/storage/random_id.h"

namespace shardkeep {

using Payloads = std::vector<std::string>;

absl::StatusOr<std::string> Spelling(const Location& location) {
  SK_RETURN_IF_ERROR(location.Validate());
  return location.store().Normalize(location.path());
}

absl::StatusOr<Publication> Publication::Begin(Operation& operation, Location folder,
                                               bool overwrite) {
  const IfExists if_exists = overwrite ? IfExists::kReplace : IfExists::kFail;
  const auto check = [&](const Payloads& /*payloads*/) -> absl::StatusOr<std::string> {
    SK_RETURN_IF_ERROR(CheckDestination(folder, if_exists));
    std::string id;
    AppendFixed64(RandomId(), id);
    return id;
  };
  SK_ASSIGN_OR_RETURN(const std::string id, operation.Round("", check));
  return Publication(operation, std::move(folder), if_exists, Fixed64(id));
}

absl::Status Publication::Write(std::span<FilePlan> files, const Source& source, Index& index) {
  SK_RETURN_IF_ERROR(operation_.Work([&] {
    return WriteShards(folder_, save_id_, files, source, operation_.workers(), created_);
  }));
  const auto gather = [&](const Payloads& tables) -> absl::StatusOr<std::string> {
    for (const std::string& table : tables) {
      SK_ASSIGN_OR_RETURN(const std::vector<ShardFile> some, DecodeShardFiles(table));
      index.files.insert(index.files.end(), some.begin(), some.end());
    }
    std::ranges::stable_sort(index.files, {}, &ShardFile::rank);
    SK_RETURN_IF_ERROR(operation_.workers().ForEach(std::ssize(index.files), 0, [&](int64_t f) {
      return CheckVisible(folder_, save_id_, index.files[f]);
    }));
    return "";
  };
  return operation_.Round(EncodeShardFiles(created_), gather).status();
}

absl::Status Publication::Finish(const std::string& catalog, std::span<FilePlan> files,
                                 const Source& source, SaveReport& report) {
  Index index{.save_id = save_id_};
  if (const absl::Status written = Guarded([&] { return Write(files, source, index); });
      !written.ok()) {
    // Rank 0 commits only after every rank has entered the round below, which this one never will.
    absl::Status verdict = operation_.Fail(written);
    RemoveShards(folder_, save_id_, created_).IgnoreError();
    return verdict;
  }
  const auto commit = [&](const Payloads& /*promises*/) -> absl::StatusOr<std::string> {
    index.catalog = catalog;
    SK_ASSIGN_OR_RETURN(const Payloads warnings, Commit(folder_, index, if_exists_));
    return PackStrings(warnings);
  };
  SK_ASSIGN_OR_RETURN(const std::string answer, operation_.Round("", commit));
  SK_ASSIGN_OR_RETURN(const Payloads warnings, UnpackStrings(answer));
  report.warnings.insert(report.warnings.end(), warnings.begin(), warnings.end());
  for (const ShardFile& file : created_) report.bytes_written += file.size;
  operation_.Warn(report.warnings);
  return absl::OkStatus();
}

}  // namespace shardkeep
