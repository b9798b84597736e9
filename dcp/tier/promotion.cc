#include "shardkeep/dcp/tier/promotion.h"

#include <algorithm>

namespace shardkeep {
namespace {

// The records of some local files, as a save's output.
class StoredRecords {
 public:
  explicit StoredRecords(std::vector<LocalCopy> copies) : copies_(std::move(copies)) {}

  // Fills `output` with the files' records, and `files` with a plan like each file.
  absl::Status Read(const LocalCheckpoint& checkpoint, CapturedState::Output& output,
                    std::vector<FilePlan>& files) {
    std::vector<Record>& records = output.records;
    for (const auto& [row, file] : copies_) {
      SK_ASSIGN_OR_RETURN(const auto footer, FooterReader::Open(*file, checkpoint.save_id, row));
      SK_ASSIGN_OR_RETURN(const std::vector<Record> some, footer->AllRecords(*file));
      records.insert(records.end(), some.begin(), some.end());
      ends_.push_back(records.size());
    }
    for (size_t f = 0, start = 0; f < copies_.size(); start = ends_[f++]) {
      files.push_back({copies_[f].row, std::span(records).subspan(start, ends_[f] - start)});
    }
    output.of_tensor = checkpoint.of_tensor;
    output.source.reads_files = true;
    output.source.fill = [this, first = records.data()](auto fragments, Reuse /*reuse*/) {
      return Fill(first, fragments);
    };
    return absl::OkStatus();
  }

  const std::vector<LocalCopy>& copies() const { return copies_; }

 private:
  absl::Status Fill(const Record* first, std::span<const Fragment> fragments) const {
    for (const auto& [record, bytes, out] : fragments) {
      const auto end = std::ranges::upper_bound(ends_, static_cast<size_t>(record - first));
      SK_RETURN_IF_ERROR(copies_[end - ends_.begin()].file->ReadAt(
          record->offset + bytes.start, std::span(out, bytes.size()), Caching::kUse));
    }
    return absl::OkStatus();
  }

  std::vector<LocalCopy> copies_;
  // For each copy, the position after its last record.
  std::vector<size_t> ends_;
};

}  // namespace

absl::StatusOr<SaveReport> Promote(Operation& operation, const LocalCheckpoint& checkpoint,
                                   SaveCall call, bool from_any) {
  call.timeline.Enter("plan");
  FileHolders holders;
  if (from_any) {
    SK_ASSIGN_OR_RETURN(holders, FindHolders(operation, checkpoint, true));
    call.history = nullptr;
  }
  std::vector<LocalCopy> supplied = checkpoint.copies;
  std::erase_if(supplied, [&](const LocalCopy& copy) {
    return (from_any ? holders[copy.row.rank][0] : copy.row.rank) != operation.rank();
  });
  std::ranges::stable_sort(supplied, {}, [](const LocalCopy& copy) { return copy.row.rank; });
  StoredRecords stored(std::move(supplied));

  SK_ASSIGN_OR_RETURN(CommitRounds commit, CommitRounds::Begin(operation, *call.destination));
  PlannedSave planned{.commit = std::move(commit),
                      .index = {.catalog = operation.rank() == 0 ? *checkpoint.catalog : ""},
                      .output = std::make_unique<CapturedState::Output>(),
                      .catalog_checksum = checkpoint.catalog_checksum};
  SK_RETURN_IF_ERROR(
      operation.Work([&] { return stored.Read(checkpoint, *planned.output, planned.files); }));
  planned.writer = &planned.commit.WriterOf(planned.files, planned.output->source);
  call.timeline.Enter("write");
  const auto write = [&] {
    SK_RETURN_IF_ERROR(planned.WriteAll(operation, call, planned.output->source));
    // The new files get new checksums, so the old ones must be found right after the reading.
    return operation.Work([&] {
      for (const LocalCopy& copy : stored.copies())
        SK_RETURN_IF_ERROR(checkpoint.Check(copy, operation.workers()));
      return absl::OkStatus();
    });
  };
  SaveReport report;
  SK_RETURN_IF_ERROR(planned.Finish(operation, call, write, report));
  call.timeline.Finish(report.timing);
  return report;
}

}  // namespace shardkeep
