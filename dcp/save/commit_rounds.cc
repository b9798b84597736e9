#include "shardkeep/dcp/save/commit_rounds.h"

#include <algorithm>

#include "shardkeep/base/bytes.h"
#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"

namespace shardkeep {

using Payloads = std::vector<std::string>;

absl::StatusOr<CommitRounds> CommitRounds::Begin(Operation& operation, Destination& destination) {
  const auto check = [&]() -> absl::StatusOr<std::string> {
    SK_RETURN_IF_ERROR(destination.Check());
    std::string id;
    AppendFixed64(RandomId(), id);
    return id;
  };
  SK_ASSIGN_OR_RETURN(const std::string id, operation.Announce(check));
  return CommitRounds(operation, destination, Fixed64(id));
}

FileWriter CommitRounds::WriterOf(std::span<FilePlan> shards, const RecordSource& source) {
  shards_ = shards;
  OutputFiles files;
  for (FilePlan& shard : shards) files.push_back(ShardOf(save_id_, shard));
  return WriterOf(std::move(files), source);
}

absl::StatusOr<std::string> CommitRounds::Open() {
  const auto open = [&]() -> absl::StatusOr<std::string> {
    opened_ = true;
    SK_RETURN_IF_ERROR(destination_.Open(save_id_, warnings_));
    return destination_.Predecessor();
  };
  return operation_.Announce(open);
}

// A rank sends its rows of the index, the sizes of its files, and then their names.
absl::Status CommitRounds::ListFiles(const std::vector<WrittenFile>& own, Index& index) {
  const auto gather = [&](const Payloads& lists) -> absl::StatusOr<std::string> {
    std::vector<std::pair<int, WrittenFile>> files;
    for (int rank = 0; rank < std::ssize(lists); ++rank) {
      SK_ASSIGN_OR_RETURN(const Payloads parts, UnpackStrings(lists[rank]));
      SK_ASSIGN_OR_RETURN(const std::vector<ShardFile> rows, DecodeShardFiles(parts.at(0)));
      index.files.insert(index.files.end(), rows.begin(), rows.end());
      SK_ASSIGN_OR_RETURN(const std::vector<int64_t> sizes, UnpackNumbers(parts.at(1)));
      for (size_t f = 0; f < sizes.size(); ++f) {
        files.push_back({rank, {parts.at(2 + f), sizes[f]}});
        job_bytes_ += sizes[f];
      }
    }
    std::ranges::stable_sort(index.files, {}, &ShardFile::rank);
    SK_RETURN_IF_ERROR(operation_.workers().ForEach(std::ssize(files), 0, [&](int64_t f) {
      const auto& [rank, file] = files[f];
      return CheckVisible(folder_ / file.name, file.size, save_id_, rank);
    }));
    return "";
  };
  std::vector<ShardFile> rows;
  for (const FilePlan& shard : shards_) rows.push_back(shard.file);
  Payloads parts = {EncodeShardFiles(rows), ""};
  std::vector<int64_t> sizes;
  for (const auto& [name, size] : own) {
    parts.push_back(name);
    sizes.push_back(size);
  }
  parts[1] = PackNumbers(sizes);
  return operation_.Round(PackStrings(parts), gather).status();
}

absl::Status CommitRounds::Commit(Index& index, SaveReport& report) {
  const auto commit = [&]() -> absl::StatusOr<std::string> {
    SK_RETURN_IF_ERROR(destination_.Commit(index, warnings_));
    AppendFixed64(job_bytes_, warnings_.emplace_back());
    return PackStrings(warnings_);
  };
  SK_ASSIGN_OR_RETURN(const std::string answer, operation_.Announce(commit));
  SK_ASSIGN_OR_RETURN(const Payloads parts, UnpackStrings(answer));
  report.warnings.insert(report.warnings.end(), parts.begin(), parts.end() - 1);
  report.timing.job_bytes = static_cast<int64_t>(Fixed64(parts.back()));
  return absl::OkStatus();
}

absl::Status CommitRounds::Finish(Index index, FileWriter& writer, Operation::Step write,
                                  SaveReport& report) {
  index.save_id = save_id_;
  absl::Status status = Guarded([&] {
    SK_ASSIGN_OR_RETURN(std::string predecessor, Open());
    writer.Succeed(std::move(predecessor));
    SK_RETURN_IF_ERROR(write());
    return ListFiles(writer.Created(), index);
  });
  // Rank 0 commits only after every rank has entered the round. One that has not may remove files.
  const bool promised = status.ok();
  if (promised) status = Commit(index, report);
  if (!status.ok()) {
    absl::Status verdict = operation_.Fail(status);
    for (const WrittenFile& file : promised ? std::vector<WrittenFile>() : writer.Created()) {
      folder_.store().Remove((folder_ / file.name).path()).IgnoreError();
    }
    if (opened_) destination_.Abandon(save_id_);
    return verdict;
  }
  report.path = folder_.path();
  for (const WrittenFile& file : writer.Created()) report.bytes_written += file.size;
  operation_.Warn(report.warnings);
  return absl::OkStatus();
}

}  // namespace shardkeep
