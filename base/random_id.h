// Random ids, which keep the files of different saves apart. CommitRounds draws the id of each
// save, and storage/ puts ids into file names and parses them back. The S3 store and the socket
// handshake use them as stamps and secrets.
#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <random>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace shardkeep {

// Returns 64 bits of the system's entropy, so that neither a trainer's seed nor a fork can repeat
// an id.
inline uint64_t RandomId() {
  std::random_device entropy("/dev/urandom");
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

// The number of characters that IdText returns.
inline constexpr size_t kIdLength = 16;

// Returns `id` as 16 lower-case hexadecimal digits.
inline std::string IdText(uint64_t id) { return absl::StrCat(absl::Hex(id, absl::kZeroPad16)); }

// Returns the id for which IdText gives exactly `text`, or nullopt if there is none.
inline std::optional<uint64_t> ParseId(std::string_view text) {
  uint64_t id = 0;
  std::from_chars(text.data(), text.data() + text.size(), id, 16);
  return IdText(id) == text ? std::optional(id) : std::nullopt;
}

}  // namespace shardkeep
