#include "shardkeep/dcp/engine/publication.h"

#include <algorithm>

#include "shardkeep/storage/bytes.h"
#include "shardkeep/storage/random_id.h"

namespace shardkeep {

using Payloads = std::vector<std::string>;

absl::StatusOr<Publication> Publication::Begin(Operation& operation, Destination& destination) {
  const auto check = [&]() -> absl::StatusOr<std::string> {
    SK_RETURN_IF_ERROR(destination.Check());
    std::string id;
    AppendFixed64(RandomId(), id);
    return id;
  };
  SK_ASSIGN_OR_RETURN(const std::string id, operation.Announce(check));
  return Publication(operation, destination, Fixed64(id));
}

absl::Status Publication::Open() {
  const auto open = [&]() -> absl::StatusOr<std::string> {
    opened_ = true;
    SK_RETURN_IF_ERROR(destination_.Open(save_id_, warnings_));
    return "";
  };
  return operation_.Announce(open).status();
}

absl::Status Publication::ListFiles(const std::vector<ShardFile>& own, Index& index) {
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
  return operation_.Round(EncodeShardFiles(own), gather).status();
}

absl::Status Publication::Commit(Index& index, SaveReport& report) {
  const auto commit = [&]() -> absl::StatusOr<std::string> {
    SK_RETURN_IF_ERROR(destination_.Commit(index, warnings_));
    int64_t bytes = 0;
    for (const ShardFile& file : index.files) bytes += file.size;
    AppendFixed64(bytes, warnings_.emplace_back());
    return PackStrings(warnings_);
  };
  SK_ASSIGN_OR_RETURN(const std::string answer, operation_.Announce(commit));
  SK_ASSIGN_OR_RETURN(const Payloads parts, UnpackStrings(answer));
  report.warnings.insert(report.warnings.end(), parts.begin(), parts.end() - 1);
  report.timing.job_bytes = static_cast<int64_t>(Fixed64(parts.back()));
  return absl::OkStatus();
}

absl::Status Publication::Finish(Index index, const ShardWriter& writer, Operation::Step write,
                                 SaveReport& report) {
  index.save_id = save_id_;
  absl::Status status = Guarded([&] {
    SK_RETURN_IF_ERROR(Open());
    SK_RETURN_IF_ERROR(write());
    return ListFiles(writer.Created(), index);
  });
  // Rank 0 commits only after every rank has entered the round. One that has not may remove files.
  const bool promised = status.ok();
  if (promised) status = Commit(index, report);
  if (!status.ok()) {
    absl::Status verdict = operation_.Fail(status);
    if (!promised) RemoveShards(folder_, save_id_, writer.Created()).IgnoreError();
    if (opened_) destination_.Abandon(save_id_);
    return verdict;
  }
  report.path = folder_.path();
  for (const ShardFile& file : writer.Created()) report.bytes_written += file.size;
  operation_.Warn(report.warnings);
  return absl::OkStatus();
}

}  // namespace shardkeep
