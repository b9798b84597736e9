// Identifiers that keep the files of different saves apart.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <random>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace shardkeep {

// From the system's entropy, so that neither a trainer's seed nor a fork repeats one.
inline uint64_t RandomId() {
  std::random_device entropy("/dev/urandom");
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

inline constexpr size_t kIdLength = 16;

inline std::string IdText(uint64_t id) { return absl::StrCat(absl::Hex(id, absl::kZeroPad16)); }

// Accepts only what IdText gives.
inline std::optional<uint64_t> ParseId(std::string_view text) {
  uint64_t id = 0;
  std::from_chars(text.data(), text.data() + text.size(), id, 16);
  return IdText(id) == text ? std::optional(id) : std::nullopt;
}

}  // namespace shardkeep
