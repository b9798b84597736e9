// Identifiers that keep the files of different saves apart.
#pragma once

#include <cstdint>
#include <random>
#include <string>

#include "absl/strings/str_cat.h"

namespace shardkeep {

// From the system's entropy, so that neither a trainer's seed nor a fork repeats one.
inline uint64_t RandomId() {
  std::random_device entropy("/dev/urandom");
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

inline std::string IdText(uint64_t id) { return absl::StrCat(absl::Hex(id, absl::kZeroPad16)); }

}  // namespace shardkeep
