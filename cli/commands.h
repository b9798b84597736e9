// The subcommands of `shardkeep` that read checkpoints: inspect, verify, diff, convert and copy.
// cli/main.cc calls them once it has parsed the arguments.
//
// Each is collective. It prints its result on rank 0 and returns the process's exit status, or an
// error for main.cc to print. `json` asks for the result as JSON.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/export.h"
#include "shardkeep/dcp/tools.h"
#include "shardkeep/dcp/tools/inspection.h"

namespace shardkeep::cli {

// The exit statuses of the process.
inline constexpr int kFine = 0;
inline constexpr int kDamagedOrDifferent = 1;
inline constexpr int kOtherFailure = 2;

struct InspectArguments {
  InspectScope scope;
  // The dotted key that was given to --map. If set, only that tensor's pieces are shown.
  std::optional<std::string> map;
};

absl::StatusOr<int> RunInspect(const Location& location, const InspectArguments& arguments,
                               ToolOptions options, bool json);
absl::StatusOr<int> RunVerify(const Location& location, const VerifyScope& scope,
                              ToolOptions options, bool json);
absl::StatusOr<int> RunDiff(const Location& first, const Location& second, const DiffScope& scope,
                            ToolOptions options, bool json);
absl::StatusOr<int> RunCopy(const Location& source, const Location& destination,
                            ToolOptions options, bool json);
// `assets` are the files and folders that were given to --assets. Where two of them have a file of
// the same name, the later one wins.
absl::StatusOr<int> RunConvert(const Location& source, const Location& destination,
                               const std::vector<Location>& assets, ExportOptions options);

}  // namespace shardkeep::cli
