#include "shardkeep/planner/path.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_join.h"
#include "shardkeep/base/text.h"

namespace shardkeep {
namespace {

// Returns whether `text` starts with `head` and then a dot.
bool Continues(std::string_view text, std::string_view head) {
  return text.size() > head.size() && text.starts_with(head) && text[head.size()] == '.';
}

}  // namespace

std::string Dotted(const Path& path) {
  return absl::StrJoin(path, ".", [](std::string* name, const Key& key) { *name += key.Text(); });
}

std::string Quoted(const Path& path) { return Quoted(Dotted(path)); }

bool Precedes(const Path& first, const Path& second) {
  return std::ranges::lexicographical_compare(first, second, [](const Key& a, const Key& b) {
    return std::tuple(a.kind() == Key::Kind::kName, a.number(), std::string_view(a.name())) <
           std::tuple(b.kind() == Key::Kind::kName, b.number(), std::string_view(b.name()));
  });
}

std::optional<Path> StripPrefix(const Path& path, std::string_view prefix) {
  for (auto step = path.begin(); step != path.end(); ++step) {
    const std::string text = step->Text();
    if (text == prefix) return Path(step + 1, path.end());
    if (Continues(text, prefix)) {
      Path rest(step, path.end());
      rest.front() = text.substr(prefix.size() + 1);
      return rest;
    }
    if (!Continues(prefix, text)) break;
    prefix.remove_prefix(text.size() + 1);
  }
  return std::nullopt;
}

}  // namespace shardkeep
