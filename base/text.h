// Turns names and numbers into text for people. The errors and logs of every layer use these
// functions, as do the listings in cli/.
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

// Returns `text` as valid UTF-8 that cannot control a terminal: control characters, direction
// overrides and invalid bytes become \xNN.
std::string Printable(std::string_view text);

// Returns Printable(text) in single quotes.
std::string Quoted(std::string_view text);

// Returns `text`, which must be valid UTF-8, cut between characters to at most `size` bytes. If
// anything was cut, "..." is appended.
std::string Shortened(std::string text, size_t size);

// Returns a size such as "512 B", "1.5 KiB" or "2.0 GiB".
std::string HumanBytes(int64_t bytes);

// Returns a count with its noun, such as "1 rank" or "3 ranks". The plural always adds an "s".
std::string Counted(int64_t count, const std::string& noun);

// Returns the items separated by commas. Only the first eight are shown, as in "..., g, h and 7
// more".
std::string ListSome(const std::vector<std::string>& items);

// Returns a text such as "rank 2" or "ranks 0-3, 8". `ranks` must be in increasing order.
std::string RankList(const std::vector<int>& ranks);

}  // namespace shardkeep
