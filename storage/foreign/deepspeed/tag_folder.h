// Recognises the files of a tag folder: the folder, such as global_step500, that one call of
// DeepSpeed's save_checkpoint writes. zero_reader.cc reads the files, and storage/foreign/folders/
// and storage/run/ use the names to find such folders.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep {

// Returns whether the name is that of a file with DeepSpeed's model states or optimizer states.
bool IsDeepSpeedFile(const std::string& name);

// The files of a tag folder whose model is whole on each rank, apart from ZeRO's partitions.
struct TagFolder {
  // Judges a folder by its listing. Returns Unimplemented for a layout that is not read, and
  // DataLoss if the names are those of several saves.
  static absl::StatusOr<TagFolder> Of(const std::vector<std::string>& names);

  std::string ModelFile(int rank) const;
  std::string OptimizerFile(int rank) const;

  // Whether each rank has a model file, as under ZeRO 3. Otherwise only rank 0 has one.
  bool has_model_per_rank = false;
  // Whether the names of the optimizer files begin with "bf16_".
  bool is_bf16 = false;
  // The highest rank in any file's name.
  int last_rank = 0;
};

// Returns the error for a run that used `feature`, such as "pipeline parallelism".
absl::Status RefuseDeepSpeed(const std::string& feature);
// Returns the error for files that are not from one save. `evidence` says how that shows.
absl::Status MixedSaves(const std::string& evidence);

}  // namespace shardkeep
