// The run folders of other trainers, and their checkpoints of several parts.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardkeep/storage/checkpoint.h"

namespace shardkeep {

// What a name such as epoch_3_step_1200.pth, iter_000001000.pt or checkpoint-500 says.
struct Progress {
  std::optional<int64_t> epoch;
  std::optional<int64_t> step;

  auto operator<=>(const Progress&) const = default;
};
std::optional<Progress> ProgressIn(const std::string& name);

// In these, `names` are the folder's.

// The name of the newest checkpoint: the one in latest_checkpoint.txt, else latest.pth, else that
// with the highest number. Nothing if it is no such run. DataLoss if the pointer leads nowhere.
absl::StatusOr<std::optional<std::string>> FindNewest(const Location& folder,
                                                      const std::vector<std::string>& names);

// Opens a file of torch.save together with those that add a suffix to its name: each rank's own
// version of it, as in iter_5_RANK1.pt, and further parts, as in iter_5_optim.pt. Null if there are
// none.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenWithSiblings(const Location& folder,
                                                             const std::vector<std::string>& names,
                                                             const std::string& name);

// Opens a folder that has a file or a DCP folder for each part of the state. Null if it is none.
absl::StatusOr<std::unique_ptr<Checkpoint>> OpenParts(const Location& folder,
                                                      const std::vector<std::string>& names);

// Where a trainer's output folder may have its run.
inline constexpr char kUsualSubfolder[] = "checkpoints";

// Empty for a file, and for a path that does not exist.
absl::StatusOr<std::vector<std::string>> NamesIn(const Location& location);

// Whether OpenParts would take the folder.
absl::StatusOr<bool> IsOfParts(const Location& folder, const std::vector<std::string>& names);

}  // namespace shardkeep
