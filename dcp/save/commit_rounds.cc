#include "shardkeep/dcp/save/commit_rounds.h"

#include <algorithm>

#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {

absl::StatusOr<CommitRounds> CommitRounds::Begin(Operation& operation, Destination& destination) {
  const auto check = [&]() -> absl::StatusOr<int64_t> {
    SK_RETURN_IF_ERROR(destination.Check());
    return static_cast<int64_t>(RandomId());
  };
  SK_ASSIGN_OR_RETURN(const int64_t id, operation.Announce<int64_t>(check));
  return CommitRounds(operation, destination, id);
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
  return operation_.Announce<std::string>(open);
}

absl::Status CommitRounds::ListFiles(const std::vector<WrittenFile>& own, Index& index) {
  std::vector<ShardFile> own_rows;
  for (const FilePlan& shard : shards_) own_rows.push_back(shard.file);
  proto::WrittenFiles written;
  written.set_rows(EncodeShardFiles(own_rows));
  for (const auto& [name, size] : own) {
    written.add_names(name);
    written.add_sizes(size);
  }
  return operation_.Report(written, [&](const std::vector<proto::WrittenFiles>& all) {
    std::vector<std::pair<int, WrittenFile>> files;
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      SK_ASSIGN_OR_RETURN(const std::vector<ShardFile> rows, DecodeShardFiles(all[rank].rows()));
      index.files.insert(index.files.end(), rows.begin(), rows.end());
      for (int f = 0; f < all[rank].names_size(); ++f) {
        files.push_back({rank, {all[rank].names(f), all[rank].sizes(f)}});
        job_bytes_ += all[rank].sizes(f);
      }
    }
    std::ranges::stable_sort(index.files, {}, &ShardFile::rank);
    return operation_.workers().ForEach(std::ssize(files), 0, [&](int64_t f) {
      const auto& [rank, file] = files[f];
      return CheckVisible(folder_ / file.name, file.size, save_id_, rank);
    });
  });
}

absl::Status CommitRounds::Commit(Index& index, SaveReport& report) {
  const auto commit = [&]() -> absl::StatusOr<proto::Committed> {
    SK_RETURN_IF_ERROR(destination_.Commit(index, warnings_));
    proto::Committed answer;
    answer.set_job_bytes(job_bytes_);
    answer.mutable_warnings()->Add(warnings_.begin(), warnings_.end());
    return answer;
  };
  SK_ASSIGN_OR_RETURN(const auto answer, operation_.Announce<proto::Committed>(commit));
  std::ranges::copy(answer.warnings(), std::back_inserter(report.warnings));
  report.timing.job_bytes = answer.job_bytes();
  return absl::OkStatus();
}

absl::Status CommitRounds::Finish(Index index, FileWriter& writer, Operation::Step write,
                                  SaveReport& report) {
  index.save_id = save_id_;
  absl::Status status = Guarded([&] {
    SK_ASSIGN_OR_RETURN(std::string predecessor, Open());
    writer.InheritAccessFrom(std::move(predecessor));
    SK_RETURN_IF_ERROR(write());
    return ListFiles(writer.Created(), index);
  });
  // Rank 0 commits only after every rank has entered the round of Commit. So a rank that failed
  // before that round may remove its files, and a rank that entered it must leave them.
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
