#include "shardkeep/dcp/save/commit_rounds.h"

#include <algorithm>

#include "shardkeep/base/random_id.h"
#include "shardkeep/base/status.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {
namespace {

// In a large job, every rank may have the same to say.
constexpr size_t kMostWarnings = 16;

}  // namespace

absl::StatusOr<CommitRounds> CommitRounds::Begin(Operation& operation, Destination& destination) {
  const auto check = [&]() -> absl::StatusOr<int64_t> {
    SK_RETURN_IF_ERROR(destination.Check());
    return static_cast<int64_t>(RandomId());
  };
  SK_ASSIGN_OR_RETURN(const int64_t save_id, operation.Announce<int64_t>(check));
  return CommitRounds(operation, destination, save_id);
}

FileWriter& CommitRounds::WriterOf(std::span<FilePlan> shards, const RecordSource& source) {
  shards_ = shards;
  OutputFiles files;
  for (FilePlan& shard : shards) files.push_back(ShardOf(save_id_, shard));
  return WriterOf(std::move(files), source);
}

FileWriter& CommitRounds::WriterOf(OutputFiles files, const RecordSource& source) {
  if (!writers_.empty()) writers_.back()->Dismiss();
  return *writers_.emplace_back(
      std::make_unique<FileWriter>(folder_, std::move(files), source, operation_.workers()));
}

std::vector<ShardFile> CommitRounds::Rows() const {
  std::vector<ShardFile> rows = reused_;
  std::ranges::sort(rows, {}, &ShardFile::first_entry);
  for (const FilePlan& shard : shards_) rows.push_back(shard.file);
  return rows;
}

std::vector<WrittenFile> CommitRounds::OwnFiles() const {
  std::vector<WrittenFile> files = writers_.back()->Created();
  for (const ShardFile& row : reused_) files.push_back({ShardName(save_id_, row), row.size});
  return files;
}

int64_t CommitRounds::ReusedBytes() const {
  int64_t bytes = 0;
  for (const ShardFile& row : reused_) bytes += row.size;
  return bytes;
}

absl::StatusOr<std::string> CommitRounds::Open() {
  const auto open = [&]() -> absl::StatusOr<proto::SaveOpening> {
    opened_ = true;
    SK_RETURN_IF_ERROR(destination_.Open(save_id_, warnings_));
    const Donors donors = destination_.FindDonors();
    proto::SaveOpening opening;
    opening.set_predecessor(destination_.Predecessor());
    opening.set_source(donors.source);
    opening.mutable_avoided()->Add(donors.avoided.begin(), donors.avoided.end());
    return opening;
  };
  SK_ASSIGN_OR_RETURN(const auto opening, operation_.Announce<proto::SaveOpening>(open));
  donors_ = {opening.source(), {opening.avoided().begin(), opening.avoided().end()}};
  return opening.predecessor();
}

absl::Status CommitRounds::ListFiles(Index& index) {
  proto::WrittenFiles written;
  written.set_rows(EncodeShardFiles(Rows()));
  written.set_bytes_reused(ReusedBytes());
  written.mutable_warnings()->Add(own_warnings_.begin(), own_warnings_.end());
  for (const auto& [name, size] : OwnFiles()) {
    written.add_names(name);
    written.add_sizes(size);
  }
  return operation_.Report(written, [&](const std::vector<proto::WrittenFiles>& all) {
    std::vector<std::pair<int, WrittenFile>> files;
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      SK_ASSIGN_OR_RETURN(const std::vector<ShardFile> rows, DecodeShardFiles(all[rank].rows()));
      index.files.insert(index.files.end(), rows.begin(), rows.end());
      job_bytes_reused_ += all[rank].bytes_reused();
      for (const std::string& warning : all[rank].warnings()) {
        if (warnings_.size() < kMostWarnings) warnings_.push_back(warning);
      }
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
    answer.set_job_bytes(job_bytes_ - job_bytes_reused_);
    answer.set_job_bytes_reused(job_bytes_reused_);
    answer.mutable_warnings()->Add(warnings_.begin(), warnings_.end());
    return answer;
  };
  SK_ASSIGN_OR_RETURN(const auto answer, operation_.Announce<proto::Committed>(commit));
  std::ranges::copy(answer.warnings(), std::back_inserter(report.warnings));
  report.timing.job_bytes = answer.job_bytes();
  report.timing.job_bytes_reused = answer.job_bytes_reused();
  return absl::OkStatus();
}

absl::Status CommitRounds::Finish(Index index, Operation::Step write, SaveReport& report) {
  index.save_id = save_id_;
  absl::Status status = Guarded([&] {
    SK_ASSIGN_OR_RETURN(std::string predecessor, Open());
    writers_.back()->InheritAccessFrom(std::move(predecessor));
    SK_RETURN_IF_ERROR(write());
    return ListFiles(index);
  });
  // Rank 0 commits only after every rank has entered the round of Commit. So a rank that failed
  // before that round may remove its files, and a rank that entered it must leave them.
  const bool promised = status.ok();
  if (promised) status = Commit(index, report);
  if (!status.ok()) {
    absl::Status verdict = operation_.Fail(status);
    for (const WrittenFile& file : promised ? std::vector<WrittenFile>() : OwnFiles()) {
      folder_.store().Remove((folder_ / file.name).path()).IgnoreError();
    }
    if (opened_) destination_.Abandon(save_id_);
    return verdict;
  }
  report.path = folder_.path();
  for (const WrittenFile& file : writers_.back()->Created()) report.bytes_written += file.size;
  report.bytes_reused = ReusedBytes();
  operation_.Warn(report.warnings);
  return absl::OkStatus();
}

}  // namespace shardkeep
