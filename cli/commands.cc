#include "shardkeep/cli/commands.h"

#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/cli/json_output.h"
#include "shardkeep/cli/listing.h"
#include "shardkeep/cli/progress_bar.h"
#include "shardkeep/cli/shard_map.h"
#include "shardkeep/dcp/comm/operation.h"
#include "shardkeep/storage/run/open_checkpoint.h"

namespace shardkeep::cli {
namespace {

// Runs `call` under a progress bar, which is gone by the time the result is printed.
template <typename Options, typename Call>
auto WithProgress(const char* label, Options& options, Call call) {
  ProgressBar bar(label, options.comm->rank() == 0, options.comm->size());
  options.run.on_progress = [&](int64_t done, int64_t total) { bar.Show(done, total); };
  options.run.on_warning = [&](const std::string& warning) {
    bar.Clear();
    std::cerr << "shardkeep: warning: " << warning << "\n";
  };
  return call();
}

// Returns the number of the tensor entry with this dotted key. The error suggests similar keys.
absl::StatusOr<int> FindTensor(const Catalog& catalog, const std::string& key) {
  std::vector<std::string> near;
  for (int e = 0; e < std::ssize(catalog.entries); ++e) {
    const std::string name = Dotted(catalog.entries[e].path);
    if (catalog.entries[e].kind != EntryKind::kTensor) {
      if (name != key) continue;
      return absl::InvalidArgumentError(Quoted(key) + " is " + Describe(catalog.entries[e]) +
                                        ", and only a tensor has a map");
    }
    if (name == key) return e;
    if (name.find(key) != std::string::npos) near.push_back(Quoted(name));
  }
  return absl::NotFoundError("there is no tensor " + Quoted(key) +
                             (near.empty() ? "" : ". Similar keys: " + ListSome(near)));
}

std::string VerdictOn(const Location& location, const VerifyReport& report, bool has_details) {
  std::string text;
  if (has_details) {
    for (const std::string& damage : report.damage) text += damage + "\n";
    for (const auto& [key, stats] : report.non_finite) {
      absl::StrAppend(&text, Printable(key), ": ", stats.nans, " NaN, ", stats.infs, " inf\n");
    }
  }
  const char* verdict = !report.damage.empty()      ? "DAMAGED"
                        : report.non_finite.empty() ? "ok"
                                                    : "NOT FINITE";
  const auto count = std::ssize(report.checkpoints);
  return absl::StrCat(text, Printable(location.path()), ": ", verdict, ", ",
                      count > 0 ? Counted(count, "checkpoint") + ", " : "",
                      Counted(report.files, "file"), ", ", HumanBytes(report.bytes),
                      report.has_checksums ? "" : " (structure only: this format has no checksums)",
                      "\n");
}

std::string AsText(const DiffReport& report) {
  std::string text;
  for (const auto& [key, detail, distance, tied] : report.differences) {
    absl::StrAppend(&text, Printable(key), ": ");
    if (distance) {
      absl::StrAppendFormat(&text, "relative %.4g, largest %.4g, ", distance->relative,
                            distance->largest);
    }
    absl::StrAppend(&text, detail, tied.empty() ? "" : " (tied: " + Printable(ListSome(tied)) + ")",
                    "\n");
  }
  for (const Difference& tie : report.ties)
    absl::StrAppend(&text, Printable(tie.key), ": ", tie.detail, "\n");
  const auto count = std::ssize(report.differences);
  return absl::StrCat(text, count == 0 ? "identical" : Counted(count, "difference"), ", ",
                      Counted(report.compared, "key"), " in common\n");
}

std::string AsText(const Location& destination, const CopyReport& report) {
  std::string text;
  for (const std::string& damage : report.damage) text += damage + "\n";
  absl::StrAppend(&text, Printable(destination.path()), ": ");
  if (!report.damage.empty())
    absl::StrAppend(&text, "LEFT OUT ", Counted(std::ssize(report.damage), "damaged checkpoint"),
                    ", ");
  if (report.checkpoints > 0)
    absl::StrAppend(&text, Counted(report.checkpoints, "checkpoint"), ", ");
  absl::StrAppend(&text, HumanBytes(report.bytes_copied), " copied and verified");
  if (report.bytes_shared > 0)
    absl::StrAppend(&text, ", ", HumanBytes(report.bytes_shared), " shared");
  if (report.bytes_present > 0)
    absl::StrAppend(&text, ", ", HumanBytes(report.bytes_present), " there already");
  return text + "\n";
}

}  // namespace

absl::StatusOr<int> RunInspect(const Location& location, const InspectArguments& arguments,
                               ToolOptions options, bool json) {
  const bool speaks = options.comm->rank() == 0;
  if (!speaks && !arguments.scope.stats) return kFine;
  const auto inspect = [&] { return Inspection::Of(location, arguments.scope, options); };
  SK_ASSIGN_OR_RETURN(const Inspection inspection, WithProgress("reading", options, inspect));
  if (!speaks) return kFine;
  if (const CheckpointReader& checkpoint = *inspection.checkpoint; arguments.map) {
    SK_ASSIGN_OR_RETURN(const int entry, FindTensor(checkpoint.catalog(), *arguments.map));
    std::cout << (json ? PiecesAsJson(checkpoint, entry) : DrawShardMap(checkpoint, entry));
    return kFine;
  }
  const Listing listing = Listing::Of(inspection);
  std::cout << (json ? AsJson(listing) : ListingAsTree(listing, location.path(), arguments.scope));
  SK_RETURN_IF_ERROR(listing.local_error);
  return kFine;
}

absl::StatusOr<int> RunVerify(const Location& location, const VerifyScope& scope,
                              ToolOptions options, bool json) {
  const auto verify = [&] { return Verify(location, options, scope); };
  absl::StatusOr<VerifyReport> report = WithProgress("verifying", options, verify);
  // A program that reads the JSON gets a report for any damage, even that of the index.
  if (json && absl::IsDataLoss(report.status()))
    report = VerifyReport{.damage = {std::string(report.status().message())}};
  SK_RETURN_IF_ERROR(report.status());
  if (options.comm->rank() == 0) {
    std::string text;
    for (const VerifyReport& one : report->checkpoints)
      text += VerdictOn(location / one.name, one, true);
    std::cout << (json ? AsJson(*report) : text + VerdictOn(location, *report, !scope.all));
  }
  return report->damage.empty() && report->non_finite.empty() ? kFine : kDamagedOrDifferent;
}

absl::StatusOr<int> RunDiff(const Location& first, const Location& second, const DiffScope& scope,
                            ToolOptions options, bool json) {
  const auto diff = [&] { return Diff(first, second, options, scope); };
  SK_ASSIGN_OR_RETURN(const DiffReport report, WithProgress("comparing", options, diff));
  if (options.comm->rank() == 0) std::cout << (json ? AsJson(report) : AsText(report));
  return report.differences.empty() ? kFine : kDamagedOrDifferent;
}

absl::StatusOr<int> RunCopy(const Location& source, const Location& destination,
                            ToolOptions options, bool json) {
  const auto copy = [&] { return Copy(source, destination, options); };
  SK_ASSIGN_OR_RETURN(const CopyReport report, WithProgress("copying", options, copy));
  if (options.comm->rank() == 0) std::cout << (json ? AsJson(report) : AsText(destination, report));
  return report.damage.empty() ? kFine : kDamagedOrDifferent;
}

absl::StatusOr<int> RunConvert(const Location& source, const Location& destination,
                               const std::vector<Location>& assets, ExportOptions options) {
  // Rank 0 reads the assets, since only its assets are written. It does so inside an operation, so
  // that the other ranks learn of a failure.
  const auto read = [&]() -> absl::Status {
    for (const Location& path : assets) {
      SK_ASSIGN_OR_RETURN(Assets found, ReadAssets(path));
      found.merge(options.assets);
      options.assets = std::move(found);
    }
    return absl::OkStatus();
  };
  SK_RETURN_IF_ERROR(Operation::Run(options.comm, options.run,
                                    [&](Operation& operation) { return operation.OnRank0(read); }));
  const auto convert = [&] { return Convert(source, destination, options); };
  SK_RETURN_IF_ERROR(WithProgress("converting", options, convert).status());
  if (options.comm->rank() == 0) {
    SK_ASSIGN_OR_RETURN(const auto written, OpenCheckpoint(destination));
    std::cout << Printable(destination.path()) << ": " << Headline(*written) << "\n";
  }
  return kFine;
}

}  // namespace shardkeep::cli
