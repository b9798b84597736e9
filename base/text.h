// Turning names and numbers into text for people.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardkeep {

// Pairs of a name and a value as text, such as the arguments on which all ranks must agree.
using NamedValues = std::vector<std::pair<std::string, std::string>>;

bool IsUtf8(std::string_view text);

// `text` as valid UTF-8 that cannot control a terminal: control characters, direction overrides
// and invalid bytes become \xNN.
std::string Printable(std::string_view text);

// Printable(text) in single quotes.
std::string Quoted(std::string_view text);

// Valid UTF-8 cut to about `size` bytes, between characters, and ending in "..." if it was cut.
std::string Shortened(std::string text, size_t size);

// "512 B", "1.5 KiB", "2.0 GiB".
std::string HumanBytes(int64_t bytes);

// "1 rank", "3 ranks".
std::string Counted(int64_t count, const std::string& noun);

// The first few items, as in "a, b, c and 7 more".
std::string ListSome(const std::vector<std::string>& items);

// Ranks in increasing order, with runs folded: "rank 2", "ranks 0-3, 8".
std::string RankList(const std::vector<int>& ranks);

}  // namespace shardkeep
