// Reads a JSON file of a trainer's, such as trainer_state.json, as plain values of a checkpoint.
#pragma once

#include <string>

#include "shardkeep/storage/foreign/foreign_reader.h"

namespace shardkeep {

// Adds a value under `base` for each key of the file's object. NaN and Infinity count as numbers,
// as they do for Python.
absl::Status AddJsonValues(ForeignReader& checkpoint, const std::string& name, const Path& base);

}  // namespace shardkeep
