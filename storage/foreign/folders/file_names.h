// Judges the files and folders of another trainer's run by their names, without opening any file.
// The search for foreign checkpoints in storage/run/ is the main caller. storage/destinations/ and
// trainer_parts.cc also use it to recognise checkpoints.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/storage/location.h"

namespace shardkeep {

// The largest number in a name that may be a step. A greater number is taken for a timestamp.
inline constexpr int64_t kLargestStep = 999'999'999;

// How far a trainer had got when it saved a checkpoint. A field that is not known is empty.
struct Progress {
  std::optional<int64_t> step;
  std::optional<int64_t> epoch;
  // A number that comes without "step" or "epoch", as in checkpoint-500. It may be either of
  // those, a count of saves, or a time.
  std::optional<int64_t> ordinal;
};

// Returns the numbers in a name such as epoch=3-step=400-v1.ckpt, iter_000001000.pt, checkpoint-500
// or 1200. Returns nullopt if the name has no number that tells progress.
std::optional<Progress> ProgressIn(const std::string& name);

// Returns the name without its digits. The result is equal for the checkpoints of one series, such
// as step_10.pt and step_200.pt.
std::string WithoutDigits(std::string name);

// Returns whether a folder with a file of this name holds a checkpoint, native or foreign.
bool MarksCheckpoint(const std::string& name);

// Returns whether the name has an extension that is usual for torch.save, such as .pt or .ckpt.
bool IsTorchFileName(const std::string& name);
// Returns whether the name has the word "last" or "latest", as last.ckpt, latest.pth and
// checkpoint_last.pt do.
bool IsCalledLast(const std::string& name);
// Returns whether a name without a number suggests a checkpoint to resume from, as ckpt.pt and
// final/ do. A name such as teacher.pt does not.
bool IsCalledCheckpoint(const std::string& name);
// Returns whether a name has no words but those for a checkpoint and its progress. True for
// model_step5.pt and for any name with a "=", and false for nan_dump_step5.pt.
bool IsPlainName(const std::string& name);
// Returns whether the name is only words such as "checkpoint" or "last" and an extension, with no
// number or other word. Examples are last.bin and checkpoint_latest.pkl.
bool IsOnlyCheckpointName(const std::string& name);
// Returns whether the name suggests a model's outputs and not a checkpoint, as samples_step_300.pt
// and eval_step_5/ do.
bool IsCalledOutput(const std::string& name);
// Returns whether the name is that of a hidden or temporary file, or of a Checkpointer's export.
bool IsNeverResumed(const std::string& name);

// Returns whether the name is that of a text file that names the newest checkpoint:
// latest_checkpoint.txt, Megatron's latest_checkpointed_iteration.txt, DeepSpeed's `latest`, or
// `last_checkpoint`.
bool IsPointerName(const std::string& name);

// Returns whether `names`, which must be sorted, contains `name`.
bool Lists(const std::vector<std::string>& names, const std::string& name);

// Returns the names in the folder at `location`. The list is empty if `location` is a file or does
// not exist.
absl::StatusOr<std::vector<std::string>> NamesIn(const Location& location);

// Returns the relative paths of the first few files in and under `folder` whose names look like
// those of checkpoints. `names` is the folder's listing. Weights in Hugging Face's form do not
// count, since they may be a base model.
absl::StatusOr<std::vector<std::string>> FindLookalikes(const Location& folder,
                                                        const std::vector<std::string>& names);

}  // namespace shardkeep
