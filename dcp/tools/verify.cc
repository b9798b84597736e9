// Defines Verify, which dcp/tools.h declares for users, a resume, the Python binding and the
// command line. The ranks share out a checkpoint's files, read all of their data, and collect the
// damage that they find.
#include <algorithm>

#include "shardkeep/base/status.h"
#include "shardkeep/dcp/load/source/leaf_ref.h"
#include "shardkeep/dcp/load/source/open_checkpoints.h"
#include "shardkeep/dcp/pipeline/reader.h"
#include "shardkeep/dcp/tools.h"

namespace shardkeep {
namespace {

// Checks that the plain values of a file decode, and that its per-rank subtrees are complete.
absl::Status CheckValues(CheckpointReader& checkpoint, int file,
                         const std::vector<Record>& records) {
  std::deque<Catalog> subtrees;
  std::vector<LeafRef> values;
  for (const Record& record : records) {
    const Entry& entry = checkpoint.catalog().entries[record.entry];
    if (entry.kind == EntryKind::kTensor || record.part != 0) continue;
    const LeafRef stored = LeafRef::Of(checkpoint, record.entry,
                                       CopyHeldBy(entry, checkpoint.summary().files[file].rank));
    if (entry.kind == EntryKind::kValue) {
      values.push_back(stored);
      continue;
    }
    SK_ASSIGN_OR_RETURN(subtrees.emplace_back(), stored.ReadSubtree());
    const Catalog& subtree = subtrees.back();
    for (int k = 0; k < std::ssize(subtree.entries); ++k) {
      if (subtree.entries[k].kind == EntryKind::kValue) values.push_back(stored.Inside(subtree, k));
    }
  }
  return ReadValues(values).status();
}

// Divides the file's data into `shares` parts, and reads and checks part number `share`. Share 0
// also checks the file's plain values and per-rank subtrees.
absl::Status CheckFile(CheckpointReader& checkpoint, int file, int share, int shares,
                       Workers& workers) {
  SK_ASSIGN_OR_RETURN(const std::vector<Record> records, checkpoint.Audit(file));
  const int64_t size = checkpoint.summary().files[file].data_size;
  // The records are requested only so that an error can name their keys.
  std::vector<ReadRequest> requests = {ReadRequest::Raw(-1, {file, 0, size}, nullptr)};
  for (const Record& record : records) {
    requests.push_back(ReadRequest::Raw(record.entry, {file, record.offset, record.size}, nullptr));
  }
  SK_ASSIGN_OR_RETURN(ReadPlan plan, PlanReads(checkpoint, requests));
  const Range mine = Chunk(std::ssize(plan.tasks), shares, share);
  plan.tasks = std::vector(plan.tasks.begin() + mine.start, plan.tasks.begin() + mine.stop);
  SK_RETURN_IF_ERROR(ReadInParallel(checkpoint, plan, workers));
  return share == 0 ? CheckValues(checkpoint, file, records) : absl::OkStatus();
}

absl::Status CheckAll(Operation& operation, CheckpointReader& checkpoint, const Location& location,
                      VerifyReport& report) {
  const std::span<const CheckpointReader::File> files = checkpoint.summary().stored_files();
  const int count = static_cast<int>(files.size());
  // With more ranks than files, several share each file.
  const int shares = std::max(1, operation.size() / std::max(1, count));
  std::vector<int> jobs;
  for (int job = operation.rank(); job < count * shares; job += operation.size()) {
    jobs.push_back(job);
    operation.workers().Expect(files[job / shares].data_size / shares);
  }
  std::vector<std::string> damage;
  SK_RETURN_IF_ERROR(operation.Work([&] {
    for (const int job : jobs) {
      absl::Status status = ExplainDamage(
          checkpoint, location,
          CheckFile(checkpoint, job / shares, job % shares, shares, operation.workers()));
      if (absl::IsDataLoss(status)) {
        damage.emplace_back(status.message());
      } else if (!status.ok()) {
        return status;
      }
    }
    return absl::OkStatus();
  }));
  report = {.files = count,
            .has_checksums = checkpoint.summary().has_checksums || checkpoint.summary().has_crcs};
  for (const CheckpointReader::File& file : files) report.bytes += file.size;
  SK_ASSIGN_OR_RETURN(report.damage, operation.Collect(damage));
  const FormatQuirks& quirks = checkpoint.catalog().quirks;
  if (!quirks.damaged_part.empty()) report.damage.push_back(quirks.damaged_part);
  operation.Warn(quirks.left_out);
  std::ranges::sort(report.damage);
  report.damage.erase(std::ranges::unique(report.damage).begin(), report.damage.end());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<VerifyReport> Verify(const Location& location, const ToolOptions& options) {
  VerifyReport report;
  const auto verify = [&](Operation& operation, Checkpoints& checkpoints) {
    return CheckAll(operation, *checkpoints[0], location, report);
  };
  SK_RETURN_IF_ERROR((ReadingCall{"Verify", {location}}.Run(options.comm, options.run, verify)));
  return report;
}

}  // namespace shardkeep
