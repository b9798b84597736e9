// Reads a trainer's JSON file, such as trainer_state.json, as plain values of a checkpoint. Called
// by folders/trainer_parts.cc.
#pragma once

#include <string>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// Adds the file `name` to the checkpoint, with a plain value under `base` for each key of the
// file's top-level object. NaN and Infinity count as numbers, as they do for Python.
absl::Status AddJsonValues(ForeignReader& checkpoint, const std::string& name, const Path& base);

}  // namespace shardkeep
