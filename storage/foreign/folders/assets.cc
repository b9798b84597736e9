// Implements storage/assets.h: reads and checks the config and tokenizer files that go with a
// model's weights. Exports, the Checkpointer and `shardkeep convert` call it.
#include "shardkeep/storage/assets.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/checkpoint_reader.h"
#include "shardkeep/storage/foreign/export_layout.h"
#include "shardkeep/storage/foreign/folders/file_names.h"
#include "shardkeep/storage/foreign/folders/trainer_parts.h"
#include "shardkeep/storage/foreign/foreign_reader.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

// Assets are held in memory, so their size is limited. The largest tokenizers have some 50 MB.
constexpr int64_t kLargestAsset = int64_t{512} << 20;

constexpr std::string_view kExtensions[] = {".json",     ".txt", ".model", ".jinja",
                                            ".tiktoken", ".spm", ".vocab", ".bpe",
                                            ".codes",    ".py",  ".md"};

constexpr std::string_view kTokenizerNames[] = {
    "tokenizer.",          "vocab.",        "merges.",       "spiece.",
    "special_tokens_map.", "added_tokens.", "chat_template."};

absl::Status AddAsset(const Location& location, Assets& assets) {
  SK_ASSIGN_OR_RETURN(const auto file, location.store().Open(location.path()));
  if (file->size() > kLargestAsset) {
    return absl::InvalidArgumentError(absl::StrCat(Quoted(location.path()), " is larger than ",
                                                   HumanBytes(kLargestAsset),
                                                   ", which is too large for an asset"));
  }
  SK_RETURN_IF_ERROR(RefuseLfsPointer(*file, location.path()));
  SK_ASSIGN_OR_RETURN(assets[location.Name()], ReadString(*file, 0, file->size()));
  return absl::OkStatus();
}

bool IsConfigOrTokenizer(const std::string& name) {
  const auto has = [&](std::string_view start) { return name.starts_with(start); };
  return IsAsset(name) && (name == kConfigName || name.ends_with("_config.json") ||
                           std::ranges::any_of(kTokenizerNames, has));
}

absl::StatusOr<Assets> ReadAssetsIf(const Location& location, bool (*wanted)(const std::string&)) {
  SK_RETURN_IF_ERROR(location.Validate());
  Store& store = location.store();
  SK_ASSIGN_OR_RETURN(const FileInfo info, store.Stat(location.path()));
  Assets assets;
  if (!info.is_folder) {
    SK_RETURN_IF_ERROR(AddAsset(location, assets));
    return assets;
  }
  SK_ASSIGN_OR_RETURN(const std::vector<std::string> names, store.List(location.path()));
  for (const std::string& name : names) {
    if (!wanted(name)) continue;
    SK_ASSIGN_OR_RETURN(const FileInfo inner, store.Stat((location / name).path()));
    if (!inner.is_folder) SK_RETURN_IF_ERROR(AddAsset(location / name, assets));
  }
  return assets;
}

}  // namespace

bool IsAsset(const std::string& name) {
  const auto has = [&](std::string_view extension) { return name.ends_with(extension); };
  return std::ranges::any_of(kExtensions, has) && !name.starts_with('.') &&
         !MarksCheckpoint(name) && name != kTrainerState;
}

absl::StatusOr<Assets> ReadAssets(const Location& location) {
  return ReadAssetsIf(location, IsAsset);
}

absl::StatusOr<Assets> ReadConfigAndTokenizer(const Location& folder) {
  return ReadAssetsIf(folder, IsConfigOrTokenizer);
}

absl::Status CheckAssets(const Assets& assets) {
  for (const auto& [name, contents] : assets) {
    if (StaysInFolder(name) && !MarksCheckpoint(name)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("an asset cannot be named ", Quoted(name),
                     ": it must be a plain file name, and not that of weights"));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
