// How far the trainer had got that saved a checkpoint without a Checkpointer. The same answer
// orders another trainer's run, and is the step that a resume reports.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "shardkeep/storage/checkpoint_reader.h"
#include "shardkeep/storage/foreign/folders/file_names.h"

namespace shardkeep {

// The parts that hold a trainer's counters, and may hold its other small parts too.
inline constexpr std::initializer_list<const char*> kCounterHolders = {
    "",          "trainer.",     "trainer_state.", "train_state.", "training_state.", "state.",
    "metadata.", "extra_state.", "app.",           "meta.",        "common."};

struct SavedProgress {
  // The step is a saved counter, else the number in the name, else the optimizer's count.
  Progress progress;
  bool has_counter = false;
  bool has_optimizer = false;
  // Whether the step is known to go on from one epoch to the next.
  bool is_global = false;
  // With gradient accumulation this lags behind the trainer's own count.
  std::optional<int64_t> optimizer_steps;
  bool step_is_optimizers = false;

  Label label() const { return {progress.step.value_or(0), progress.epoch}; }
};

absl::StatusOr<SavedProgress> ProgressOf(CheckpointReader& checkpoint);

// A hash of samples of the tensors. It is equal for two files that were saved from one state.
absl::StatusOr<uint64_t> LikenessOf(CheckpointReader& checkpoint);

}  // namespace shardkeep
