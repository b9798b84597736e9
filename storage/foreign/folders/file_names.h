// What the names in another trainer's run folder say, before any file is opened.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

// A greater number in a name is a time.
inline constexpr int64_t kLargestStep = 999'999'999;

// How far a trainer had got.
struct Progress {
  std::optional<int64_t> step;
  std::optional<int64_t> epoch;
  // A number that comes without "step" or "epoch", as in checkpoint-500. It may be either of
  // those, a count of saves, or a time.
  std::optional<int64_t> ordinal;
};

// For names such as epoch=3-step=400-v1.ckpt, iter_000001000.pt, checkpoint-500 or 1200.
std::optional<Progress> ProgressIn(const std::string& name);

// Equal for the checkpoints of one series.
std::string WithoutDigits(std::string name);

// Whether a folder with a file of this name holds a checkpoint, ours or another tool's.
bool MarksCheckpoint(const std::string& name);

// By its extension, such as .pt or .ckpt.
bool IsTorchFileName(const std::string& name);
// As in last.ckpt, latest.pth or checkpoint_last.pt.
bool IsCalledLast(const std::string& name);
// Whether a name without a number says that a trainer goes on from it, as ckpt.pt and final/ do.
// A name such as teacher.pt does not.
bool IsCalledCheckpoint(const std::string& name);
// Whether a name has no words but those for a checkpoint and its progress, unlike
// nan_dump_step5.pt.
bool IsPlainName(const std::string& name);
// As in last.bin or checkpoint_latest.pkl: an extension, and no number or other word.
bool IsOnlyCheckpointName(const std::string& name);
// As in samples_step_300.pt or eval_step_5/.
bool IsCalledOutput(const std::string& name);
// Hidden, temporary, or a Checkpointer's export.
bool IsNeverResumed(const std::string& name);

// A text file that names the newest checkpoint: latest_checkpoint.txt, Megatron's
// latest_checkpointed_iteration.txt, DeepSpeed's `latest`, or `last_checkpoint`.
bool IsPointerName(const std::string& name);

// Whether the sorted names of a folder have this one.
bool Lists(const std::vector<std::string>& names, const std::string& name);

// Empty for a file, and for a path that does not exist.
absl::StatusOr<std::vector<std::string>> NamesIn(const Location& location);

// The paths of the first few files in and under `folder` that look like those of checkpoints.
// `names` are the folder's. Weights in Hugging Face's form do not count: they may be a base model.
absl::StatusOr<std::vector<std::string>> FindLookalikes(const Location& folder,
                                                        const std::vector<std::string>& names);

}  // namespace shardkeep
