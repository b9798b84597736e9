// Defines Verify, which dcp/tools.h declares for users, a resume, the Python binding and the
// command line. The ranks share out a checkpoint's files, read all of their data, and collect the
// damage that they find.
#include <algorithm>
#include <deque>
#include <numeric>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/load/source/leaf_ref.h"
#include "shardkeep/dcp/load/source/open_checkpoints.h"
#include "shardkeep/dcp/save/pending_save.h"
#include "shardkeep/dcp/tools.h"
#include "shardkeep/dcp/tools/file_check.h"
#include "shardkeep/dcp/tools/stats.h"
#include "shardkeep/storage/run/foreign_checkpoint.h"

namespace shardkeep {
namespace {

// Checks that the plain values of a file decode, and that its per-rank subtrees are complete.
absl::Status CheckValues(CheckpointReader& checkpoint, int file) {
  SK_ASSIGN_OR_RETURN(const std::vector<Record> records, checkpoint.Audit(file));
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
      const int file = job / shares;
      absl::Status status = CheckFile(checkpoint, file, operation.workers(), job % shares, shares);
      if (status.ok() && job % shares == 0) status = CheckValues(checkpoint, file);
      status = ExplainDamage(checkpoint, location, std::move(status));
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

absl::Status FindNonFinite(Operation& operation, CheckpointReader& checkpoint,
                           VerifyReport& report) {
  std::vector<int> entries(checkpoint.catalog().entries.size());
  std::iota(entries.begin(), entries.end(), 0);
  SK_ASSIGN_OR_RETURN(const auto all, StatsOfEntries(operation, checkpoint, entries));
  for (const TensorStats& tensor : all | std::views::join) {
    if (tensor.stats.nans + tensor.stats.infs > 0) report.non_finite.push_back(tensor);
  }
  return absl::OkStatus();
}

// Collective. `chosen` says that `location` is a checkpoint that a run's listing has.
absl::StatusOr<VerifyReport> VerifyOne(const Location& location, const ToolOptions& options,
                                       bool finite, bool chosen) {
  VerifyReport report;
  const auto verify = [&](Operation& operation, Checkpoints& checkpoints) {
    SK_RETURN_IF_ERROR(CheckAll(operation, *checkpoints[0], location, report));
    if (!finite || !report.damage.empty()) return absl::OkStatus();
    return FindNonFinite(operation, *checkpoints[0], report);
  };
  const ReadingCall call{
      "Verify", {location}, {{"`finite`", absl::StrCat(finite)}}, Viewers::kAll, chosen};
  SK_RETURN_IF_ERROR(call.Run(options.comm, options.run, verify));
  return report;
}

// Collective. Returns the names of the run's finished checkpoints, oldest first.
absl::StatusOr<std::vector<std::string>> FinishedIn(const Location& root,
                                                    const ToolOptions& options) {
  using Names = std::vector<std::string>;
  const auto list = [&]() -> absl::StatusOr<Names> {
    SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> all, ListCheckpoints(root));
    Names names;
    for (const CheckpointInfo& info : all) {
      if (info.condition != Condition::kUnfinished) names.push_back(info.name);
    }
    return names;
  };
  return Operation::RunWithResult<Names>(
      options.comm, options.run, [&](Operation& operation) -> absl::StatusOr<Names> {
        SK_RETURN_IF_ERROR(operation.Agree("Verify of a whole run", {}));
        return operation.Announce<Names>(list);
      });
}

absl::StatusOr<VerifyReport> VerifyRun(const Location& root, const ToolOptions& options,
                                       bool finite) {
  SK_ASSIGN_OR_RETURN(const auto comm, OrDefault(options.comm));
  SK_RETURN_IF_ERROR(AwaitLastSave(*comm));
  SK_ASSIGN_OR_RETURN(const std::vector<std::string> names, FinishedIn(root, options));
  VerifyReport whole{.has_checksums = true};
  for (const std::string& name : names) {
    absl::StatusOr<VerifyReport> report = VerifyOne(MemberOf(root, name), options, finite, true);
    if (!report.ok() || !report->damage.empty()) {
      // A job may have pruned the checkpoint meanwhile.
      SK_ASSIGN_OR_RETURN(const std::vector<std::string> left, FinishedIn(root, options));
      if (std::ranges::count(left, name) == 0) continue;
    }
    // A checkpoint that is listed, and is not found, has lost its index.
    if (absl::IsDataLoss(report.status()) || absl::IsNotFound(report.status())) {
      report =
          VerifyReport{.has_checksums = true, .damage = {std::string(report.status().message())}};
    }
    SK_RETURN_IF_ERROR(report.status());
    report->name = name;
    whole.files += report->files;
    whole.bytes += report->bytes;
    whole.has_checksums &= report->has_checksums;
    std::ranges::copy(report->damage, std::back_inserter(whole.damage));
    std::ranges::copy(report->non_finite, std::back_inserter(whole.non_finite));
    whole.checkpoints.push_back(*std::move(report));
  }
  if (!whole.checkpoints.empty()) return whole;
  return absl::NotFoundError(Quoted(root.path()) + " is no run folder with a finished checkpoint");
}

}  // namespace

absl::StatusOr<VerifyReport> Verify(const Location& location, const ToolOptions& options,
                                    const VerifyScope& scope) {
  return scope.all ? VerifyRun(location, options, scope.finite)
                   : VerifyOne(location, options, scope.finite, false);
}

}  // namespace shardkeep
