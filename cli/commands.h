// The subcommands. Each prints its result on rank 0, and returns the process's exit status.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/dcp/export.h"
#include "shardkeep/dcp/tools.h"

namespace shardkeep::cli {

inline constexpr int kFine = 0;
inline constexpr int kDamagedOrDifferent = 1;
inline constexpr int kOtherFailure = 2;

struct InspectArguments {
  bool json = false;
  std::optional<std::string> map;
};

absl::StatusOr<int> RunInspect(const Location& location, const InspectArguments& arguments);
absl::StatusOr<int> RunVerify(const Location& location, ToolOptions options);
absl::StatusOr<int> RunDiff(const Location& first, const Location& second, ToolOptions options);
// Of the `assets`, later ones win.
absl::StatusOr<int> RunConvert(const Location& source, const Location& destination,
                               const std::vector<Location>& assets, ExportOptions options);

}  // namespace shardkeep::cli
