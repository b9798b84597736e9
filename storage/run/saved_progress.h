// Works out how far training had got in a checkpoint that was saved without a Checkpointer.
// ExamineForeign uses the answer to order another trainer's run, and dcp/load/load.cc for the step
// that a resume reports.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "shardkeep/storage/checkpoint_reader.h"
#include "shardkeep/storage/foreign/folders/file_names.h"

namespace shardkeep {

// The prefixes of the keys under which trainers keep their counters, as in "trainer.global_step".
// These parts may hold a trainer's other small state too.
inline constexpr std::initializer_list<const char*> kCounterHolders = {
    "",          "trainer.",     "trainer_state.", "train_state.", "training_state.", "state.",
    "metadata.", "extra_state.", "app.",           "meta.",        "common.",         "deepspeed."};

struct SavedProgress {
  // The step and the epoch. The step is a saved counter, else the number in the name, else the
  // optimizer's count.
  Progress progress;
  // Whether the checkpoint has a saved step or epoch.
  bool has_counter = false;
  bool has_optimizer = false;
  // Whether the step is known to count on from one epoch to the next, and not to restart.
  bool is_global = false;
  // The step count in the optimizer's state. With gradient accumulation it lags behind the
  // trainer's own count.
  std::optional<int64_t> optimizer_steps;
  // Whether `progress.step` was taken from `optimizer_steps`.
  bool step_is_optimizers = false;

  Label label() const { return {progress.step.value_or(0), progress.epoch}; }
};

// Returns the progress in the checkpoint's run record or, without one, in its counters and its
// name.
absl::StatusOr<SavedProgress> ProgressOf(CheckpointReader& checkpoint);

// Returns a hash of samples of the tensors, which is equal for two files that were saved from one
// state.
absl::StatusOr<uint64_t> SampleHashOf(CheckpointReader& checkpoint);

}  // namespace shardkeep
