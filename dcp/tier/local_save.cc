#include "shardkeep/dcp/tier/local_save.h"

#include <algorithm>
#include <thread>

#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {
namespace {

// Returns more than the size of the footer that `plan` will get.
int64_t RoomForFooter(const FilePlan& plan) {
  int64_t room = (16 << 10) + plan.file.data_size / kBlockSize * 16;
  for (const Record& record : plan.records) room += 48 + 20 * std::ssize(record.box.shape);
  return room;
}

absl::Status FailureOf(const std::vector<MirroredFile>& files) {
  absl::Status failure;
  for (const MirroredFile& one : files) failure.Update(one.file->failure());
  return failure;
}

}  // namespace

absl::StatusOr<std::string> LocalSave::Try(Operation& operation, Operation::Step step) {
  absl::Status own;
  SK_RETURN_IF_ERROR(operation.Work([&] {
    own = step();
    return absl::OkStatus();
  }));
  return FirstProblem(operation, own);
}

absl::Status LocalSave::Reserve(const ShardFile& row, const FileNeed& need,
                                std::vector<MirroredFile>& files) {
  const Location& folder = checkpoint_.folder;
  SK_RETURN_IF_ERROR(folder.store().MakePrivateFolder(folder.path()));
  SK_ASSIGN_OR_RETURN(auto file,
                      storage_.files.Take(folder / ShardName(checkpoint_.save_id, row), need));
  files.push_back({std::move(file), row.size});
  return absl::OkStatus();
}

absl::StatusOr<std::string> LocalSave::Begin(Operation& operation, uint64_t save_id,
                                             std::span<const FilePlan> files,
                                             const CapturedState::Output& output) {
  SK_ASSIGN_OR_RETURN(std::string refusal, storage_.Prepare(operation));
  if (!refusal.empty()) return refusal;
  checkpoint_.folder = storage_.folder.path() / RunEntryName(label_.step, save_id);
  checkpoint_.save_id = save_id;
  checkpoint_.of_tensor = output.of_tensor;
  plans_.assign(files.begin(), files.end());
  const auto reserve = [&] {
    SK_RETURN_IF_ERROR(storage_.MakeFolder());
    for (const FilePlan& plan : plans_) {
      const int64_t size = plan.file.data_size;
      SK_RETURN_IF_ERROR(
          Reserve(plan.file, {size, size + RoomForFooter(plan), output.source.device}, own_));
    }
    return absl::OkStatus();
  };
  SK_ASSIGN_OR_RETURN(refusal, Try(operation, reserve));
  if (!refusal.empty()) return refusal;

  OutputFiles shards;
  for (FilePlan& plan : plans_) shards.push_back(ShardOf(save_id, plan));
  writer_ = std::make_unique<FileWriter>(checkpoint_.folder, std::move(shards), output.source,
                                         operation.workers());
  for (size_t f = 0; f < own_.size(); ++f) writer_->WriteInto(f, own_[f].file);
  return "";
}

std::span<const ShardFile> LocalSave::RowsOf(int writer) const {
  return std::ranges::equal_range(checkpoint_.rows, writer, {}, &ShardFile::rank);
}

void LocalSave::Keep(int writer, const std::vector<MirroredFile>& files) {
  for (size_t f = 0; f < files.size(); ++f) {
    checkpoint_.copies.push_back({RowsOf(writer)[f], files[f].file->reader()});
    checkpoint_.files.push_back(files[f].file);
  }
}

absl::Status LocalSave::MakeIndex(Operation& operation, const std::string& catalog) {
  std::vector<ShardFile> rows;
  for (size_t f = 0; f < plans_.size(); ++f) {
    rows.push_back(plans_[f].file);
    own_[f].size = plans_[f].file.size;
  }
  const bool is_new = storage_.catalog_checksum != checkpoint_.catalog_checksum;
  const auto make = [&](const std::vector<std::string>& all) -> absl::StatusOr<proto::LocalIndex> {
    std::vector<ShardFile> joined;
    for (const std::string& bytes : all) {
      SK_ASSIGN_OR_RETURN(const std::vector<ShardFile> some, DecodeShardFiles(bytes));
      joined.insert(joined.end(), some.begin(), some.end());
    }
    proto::LocalIndex index;
    index.set_rows(EncodeShardFiles(joined));
    index.set_record(EncodeRunRecord(lineage_.NextRecord(label_)));
    if (is_new) index.set_catalog(catalog);
    return index;
  };
  SK_ASSIGN_OR_RETURN(auto index, operation.Round<proto::LocalIndex>(EncodeShardFiles(rows), make));
  if (is_new && storage_.nodes().IsLeader(operation.rank()))
    storage_.catalog = std::make_shared<std::string>(std::move(*index.mutable_catalog()));
  storage_.catalog_checksum = checkpoint_.catalog_checksum;
  checkpoint_.catalog = storage_.catalog;
  SK_ASSIGN_OR_RETURN(checkpoint_.rows, DecodeShardFiles(index.rows()));
  SK_ASSIGN_OR_RETURN(const std::optional<RunRecord> record, DecodeRunRecord(index.record()));
  checkpoint_.run = std::make_shared<RunRecord>(record.value_or(RunRecord()));
  Keep(operation.rank(), own_);
  return absl::OkStatus();
}

absl::StatusOr<std::string> LocalSave::MakeMirrors(Operation& operation) {
  if (storage_.mirrors() == 0) return "";
  const MirrorRoutes routes = storage_.nodes().RoutesOf(operation.rank(), storage_.mirrors());
  std::vector<std::vector<MirroredFile>> received(routes.incoming.size());
  const auto reserve = [&] {
    for (size_t i = 0; i < received.size(); ++i) {
      for (const ShardFile& row : RowsOf(routes.incoming[i].peer))
        SK_RETURN_IF_ERROR(Reserve(row, {row.size, row.size}, received[i]));
    }
    return absl::OkStatus();
  };
  SK_ASSIGN_OR_RETURN(std::string problem, Try(operation, reserve));
  if (problem.empty()) {
    SK_RETURN_IF_ERROR(Mirror(operation, storage_.transport(), routes, own_, received));
    absl::Status failure = FailureOf(own_);
    for (const std::vector<MirroredFile>& files : received) failure.Update(FailureOf(files));
    SK_ASSIGN_OR_RETURN(problem, FirstProblem(operation, failure));
  }
  for (size_t i = 0; i < received.size(); ++i) {
    if (problem.empty()) {
      Keep(routes.incoming[i].peer, received[i]);
    } else {
      for (const MirroredFile& mirror : received[i]) storage_.files.Remove(mirror.file);
    }
  }
  return problem;
}

absl::StatusOr<std::string> LocalSave::Publish(Operation& operation) {
  const RunRecord& record = checkpoint_.record();
  if (storage_.marked_job != record.ancestry.job) {
    SK_RETURN_IF_ERROR(operation.OnRank0(
        [&] { return WriteTierMark(lineage_.run().root(), storage_.MarkOf(record)); }));
    storage_.marked_job = record.ancestry.job;
  }
  return Try(operation, [&] {
    if (!storage_.nodes().IsLeader(operation.rank())) return absl::OkStatus();
    return storage_.Publish(checkpoint_.folder.Name(),
                            {checkpoint_.save_id, *checkpoint_.catalog, checkpoint_.rows, record},
                            checkpoint_.pinned, checkpoint_.exported);
  });
}

absl::StatusOr<std::string> LocalSave::Finish(Operation& operation, const std::string& catalog,
                                              uint64_t catalog_checksum, Operation::Step write,
                                              SaveReport& report) {
  SK_RETURN_IF_ERROR(write());
  SK_ASSIGN_OR_RETURN(std::string refusal, FirstProblem(operation, FailureOf(own_)));
  if (!refusal.empty()) return refusal;
  checkpoint_.catalog_checksum = catalog_checksum;
  SK_RETURN_IF_ERROR(MakeIndex(operation, catalog));
  SK_ASSIGN_OR_RETURN(const std::string unmirrored, MakeMirrors(operation));
  SK_ASSIGN_OR_RETURN(const std::string unpublished, Publish(operation));
  if (operation.rank() == 0) lineage_.CommittedLocally(checkpoint_.record());

  const std::string& problem = unmirrored.empty() ? unpublished : unmirrored;
  if (!problem.empty()) {
    report.warnings.push_back(
        "the local tier cannot protect this save, which therefore waits for the run folder: " +
        problem);
  }
  report.path = checkpoint_.folder.path();
  report.local = true;
  for (const MirroredFile& one : own_) report.bytes_written += one.size;
  for (const ShardFile& row : checkpoint_.rows) report.timing.job_bytes += row.size;
  outcome_ = {std::make_shared<LocalCheckpoint>(std::move(checkpoint_)), !problem.empty()};
  operation.Warn(report.warnings);
  return "";
}

absl::Status LocalSave::GiveWay(Operation& operation) {
  // The memory of these files lasts as long as `own_`, and may still hold the snapshot.
  for (const MirroredFile& one : own_) storage_.files.Remove(one.file);
  const Location& folder = checkpoint_.folder;
  if (checkpoint_.save_id != 0) folder.store().RemoveFolder(folder.path()).IgnoreError();
  while (!promoter_.IsIdle()) {
    SK_RETURN_IF_ERROR(operation.Watch(false));
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
