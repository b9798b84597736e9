#include "shardkeep/cli/commands.h"

#include <iostream>

#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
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

}  // namespace

absl::StatusOr<int> RunInspect(const Location& location, const InspectArguments& arguments) {
  SK_ASSIGN_OR_RETURN(const auto checkpoint, OpenCheckpoint(location));
  if (arguments.map) {
    SK_ASSIGN_OR_RETURN(const int entry, FindTensor(checkpoint->catalog(), *arguments.map));
    std::cout << (arguments.json ? PiecesAsJson(*checkpoint, entry)
                                 : DrawShardMap(*checkpoint, entry));
    return kFine;
  }
  const Listing listing = Listing::Of(*checkpoint);
  std::cout << (arguments.json ? ListingAsJson(listing) : ListingAsTree(listing, location.path()));
  SK_RETURN_IF_ERROR(listing.local_error);
  return kFine;
}

absl::StatusOr<int> RunVerify(const Location& location, ToolOptions options) {
  const auto verify = [&] { return Verify(location, options); };
  SK_ASSIGN_OR_RETURN(const VerifyReport report, WithProgress("verifying", options, verify));
  if (options.comm->rank() == 0) {
    for (const std::string& damage : report.damage) std::cout << damage << "\n";
    std::cout << Printable(location.path()) << (report.damage.empty() ? ": ok, " : ": DAMAGED, ")
              << Counted(report.files, "file") << ", " << HumanBytes(report.bytes)
              << (report.has_checksums ? "" : " (structure only: this format has no checksums)")
              << "\n";
  }
  return report.damage.empty() ? kFine : kDamagedOrDifferent;
}

absl::StatusOr<int> RunDiff(const Location& first, const Location& second, ToolOptions options) {
  const auto diff = [&] { return Diff(first, second, options); };
  SK_ASSIGN_OR_RETURN(const DiffReport report, WithProgress("comparing", options, diff));
  if (options.comm->rank() == 0) {
    for (const auto& [key, detail] : report.differences) {
      std::cout << Printable(key) << ": " << detail << "\n";
    }
    std::cout << (report.differences.empty()
                      ? "identical"
                      : Counted(std::ssize(report.differences), "difference"))
              << ", " << Counted(report.compared, "key") << " in common\n";
  }
  return report.differences.empty() ? kFine : kDamagedOrDifferent;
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
