#include "shardkeep/storage/foreign/folders/file_names.h"

#include <algorithm>
#include <deque>
#include <regex>

#include "absl/strings/ascii.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/foreign/deepspeed/tag_folder.h"
#include "shardkeep/storage/foreign/folders/trainer_parts.h"
#include "shardkeep/storage/foreign/hugging_face/folder_reader.h"
#include "shardkeep/storage/foreign/torch/dcp_reader.h"
#include "shardkeep/storage/foreign/torch/file_reader.h"
#include "shardkeep/storage/native/index.h"

namespace shardkeep {
namespace {

// The limits of FindLookalikes, which must stop early because the folder may hold a whole project.
constexpr int kDeepestLookalike = 4;
constexpr int kMostListings = 512;
constexpr size_t kMostLookalikes = 4;

// Compiles a pattern that ignores case. The result is never freed, and is meant for a static.
std::regex& Pattern(const char* text) { return *new std::regex(text, std::regex::icase); }

std::optional<int64_t> NumberIn(const std::string& name, const std::regex& pattern) {
  std::smatch parts;
  if (!std::regex_search(name, parts, pattern)) return std::nullopt;
  return std::stoll(parts[1]);
}

bool IsExportName(const std::string& name) {
  static const auto& pattern = Pattern(R"(export-\d{9,}(-\d+)?(\.\w+)?)");
  return std::regex_match(name, pattern);
}

// Returns whether the file `name`, at the relative `path`, looks like part of a checkpoint. A
// subfolder may hold a data set, so an extension such as .pt is enough only at the top level.
bool LooksLikeCheckpoint(const std::string& path, const std::string& name) {
  static const auto& telling =
      Pattern(R"(model|ckpt|checkpoint|optim|state|weight|last|best|rank)");
  static const auto& other_data = Pattern(R"(.*\.(safetensors|bin|pkl|tar|npz|msgpack|h5))");
  if (IsTorchFileName(name)) {
    return path == name || std::regex_search(name, telling) ||
           (ProgressIn(name) && !IsCalledOutput(path));
  }
  return name.ends_with(".distcp") || name == "_CHECKPOINT_METADATA" || IsExportName(name) ||
         HasTrainerState({name}) || (IsPointerName(name) && name.ends_with(".txt")) ||
         (MarksCheckpoint(name) && !IsHuggingFaceWeights(name)) ||
         (ProgressIn(name) && !IsCalledOutput(path) && std::regex_match(name, other_data));
}

}  // namespace

std::optional<Progress> ProgressIn(const std::string& name) {
  static const auto& step =
      Pattern(R"((?:^|[^a-z])(?:steps?|iteration|iters?)[-_=]?(\d{1,18})(?!\d))");
  static const auto& epoch = Pattern(R"((?:^|[^a-z])epoch[-_=]?(\d{1,18})(?!\d))");
  // A file such as 3.pt is as likely to be one rank's, so a bare number counts only for a folder.
  static const auto& ordinal = Pattern(
      R"((?:^(?=\d+$)|(?:^|[^a-z])(?:(?:checkpoint|ckpt|snapshot)[-_=]?|model[-_](?=\d{3}))))"
      R"((\d{1,18})(?:\.[a-z.]+)?$)");
  const Progress progress{NumberIn(name, step), NumberIn(name, epoch), NumberIn(name, ordinal)};
  if (!progress.step && !progress.epoch && !progress.ordinal) return std::nullopt;
  return progress;
}

std::string WithoutDigits(std::string name) {
  std::erase_if(name, absl::ascii_isdigit);
  return name;
}

bool MarksCheckpoint(const std::string& name) {
  return name == kIndexName || IsHuggingFaceWeights(name) || IsDcpMetadata(name) ||
         IsRankFile(name) || IsDeepSpeedFile(name);
}

bool IsTorchFileName(const std::string& name) {
  const std::string lower = absl::AsciiStrToLower(name);
  return std::ranges::any_of(
      std::initializer_list<const char*>{".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar"},
      [&](const char* extension) { return lower.ends_with(extension); });
}

bool IsCalledLast(const std::string& name) {
  static const auto& pattern = Pattern("(^|[^a-z])(last|latest)([^a-z]|$)");
  return std::regex_search(name, pattern);
}

bool IsCalledCheckpoint(const std::string& name) {
  static const auto& pattern = Pattern(
      R"((^|[^a-z.])(checkpoint|ckpt|snapshot|resume|last|latest|final|best)([^a-z]|$)|=|^(model|state)\.)");
  return std::regex_search(name, pattern);
}

bool IsPlainName(const std::string& name) {
  static const auto& words = Pattern(
      "checkpoint|ckpt|snapshot|model|global|steps?|iteration|iters?|epoch|latest|last|pth|pt|tar|["
      "^a-z]");
  return name.find('=') != std::string::npos || std::regex_replace(name, words, "").empty();
}

bool IsOnlyCheckpointName(const std::string& name) {
  static const auto& pattern = Pattern(R"(^((checkpoint|ckpt|last|latest)[-_.]?)+\.[a-z.]+$)");
  return std::regex_search(name, pattern);
}

bool IsCalledOutput(const std::string& name) {
  static const auto& pattern = Pattern(
      "(^|[^a-z])(sample|pred|eval|activation|embed|feature|logit|latent|result|metric|grad)");
  return std::regex_search(name, pattern);
}

bool IsNeverResumed(const std::string& name) {
  static const auto& pattern =
      Pattern("(^|[^a-z])(tmp|temp|partial|incomplete)(?![a-z0-9=]|_0\\.)");
  return name.starts_with('.') || IsExportName(name) || std::regex_search(name, pattern);
}

bool IsPointerName(const std::string& name) {
  return name == "latest_checkpoint.txt" || name == "latest_checkpointed_iteration.txt" ||
         name == "latest" || name == "last_checkpoint";
}

bool Lists(const std::vector<std::string>& names, const std::string& name) {
  return std::ranges::binary_search(names, name);
}

absl::StatusOr<std::vector<std::string>> NamesIn(const Location& location) {
  const absl::StatusOr<FileInfo> info = location.store().Stat(location.path());
  SK_RETURN_IF_ERROR(IgnoreAbsence(info.status()));
  if (!info.ok() || !info->is_folder) return std::vector<std::string>();
  return location.store().List(location.path());
}

absl::StatusOr<std::vector<std::string>> FindLookalikes(const Location& folder,
                                                        const std::vector<std::string>& names) {
  std::vector<std::string> found;
  std::deque<std::string> waiting;
  const auto look_at = [&](const std::string& above, const std::vector<std::string>& inside) {
    static const auto& file_name = Pattern(R"(.*\.[a-z]\w{0,10})");
    for (const std::string& name : inside) {
      const std::string path = above + name;
      if (LooksLikeCheckpoint(path, name)) {
        found.push_back(path);
      } else if (!name.starts_with('.') && std::ranges::count(path, '/') < kDeepestLookalike &&
                 !std::regex_match(name, file_name)) {
        waiting.push_back(path);
      }
    }
  };
  look_at("", names);
  for (int listings = 0; found.empty() && !waiting.empty() && listings < kMostListings;
       ++listings) {
    const std::string path = std::move(waiting.front());
    waiting.pop_front();
    const absl::StatusOr<std::vector<std::string>> inside = NamesIn(folder / path);
    // Only a store that is unavailable fails the search. Other errors are skipped: a folder such as
    // lost+found belongs to another user, and a link may lead nowhere.
    if (absl::IsUnavailable(inside.status())) return inside.status();
    if (inside.ok()) look_at(path + "/", *inside);
  }
  found.resize(std::min(found.size(), kMostLookalikes));
  return found;
}

}  // namespace shardkeep
