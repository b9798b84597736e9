#include "shardkeep/storage/run/foreign_pointers.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/checkpoint_reader.h"
#include "shardkeep/storage/foreign/folders/file_names.h"
#include "shardkeep/storage/run/run_folder.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

constexpr int64_t kLargestPointer = 16 << 10;

// Returns the last component of a pointer's target, so that a path that was written on another
// machine, or before the run was moved, still counts. A relative path with ".." is kept whole.
std::string OwnName(std::string_view path) {
  while (path.ends_with('/')) path.remove_suffix(1);
  if (path.starts_with('/') || path.find("..") == std::string_view::npos)
    path.remove_prefix(path.rfind('/') + 1);
  return std::string(path);
}

absl::StatusOr<std::string> FollowPointer(const Location& pointer,
                                          const std::vector<std::string>& names) {
  const std::string& path = pointer.path();
  SK_ASSIGN_OR_RETURN(const auto file, pointer.store().Open(path));
  SK_RETURN_IF_ERROR(RefuseLfsPointer(*file, path));
  SK_ASSIGN_OR_RETURN(std::string text,
                      ReadString(*file, 0, std::min(file->size(), kLargestPointer)));
  // Editors add a byte-order mark, and some write UTF-16.
  for (const std::string_view mark : {"\xef\xbb\xbf", "\xff\xfe", "\xfe\xff"}) {
    if (!text.starts_with(mark)) continue;
    text.erase(0, mark.size());
    if (mark.size() == 2) std::erase(text, '\0');
  }
  absl::StripAsciiWhitespace(&text);
  if (std::string name = OwnName(text); Lists(names, name)) return name;
  // Megatron's pointer has only the number: 1000 for iter_0001000.
  if (int64_t step = 0; absl::SimpleAtoi(text, &step)) {
    for (const std::string& name : names) {
      if (IsPlainName(name) && ProgressIn(name).value_or(Progress()).step == step) return name;
    }
  }
  return absl::DataLossError(
      text.empty() ? Quoted(path) + " is empty, and should name the newest checkpoint"
                   : absl::StrCat(Quoted(path), " names ", Shortened(Quoted(text), 300),
                                  ", which is not in its folder"));
}

}  // namespace

absl::StatusOr<std::set<std::string>> ReadPointers(const Location& root, const std::string& above,
                                                   const std::vector<std::string>& names,
                                                   RunPointer& pointer) {
  std::set<std::string> links;
  Store& store = root.store();
  for (const std::string& name : names) {
    if (!IsCalledLast(name)) continue;
    const Location path = root / (above + name);
    const absl::StatusOr<FileInfo> info = store.Stat(path.path());
    SK_RETURN_IF_ERROR(IgnoreAbsence(info.status()));
    if (IsPointerName(name) && info.ok() && !info->is_folder) {
      const absl::StatusOr<std::string> target = FollowPointer(path, names);
      pointer = {above + name, above + target.value_or(""), info->time, target.status()};
      continue;
    }
    // A link such as latest.log says nothing about checkpoints.
    if (!IsTorchFileName(name) && name != kLatestName && name != "last") continue;
    SK_ASSIGN_OR_RETURN(const std::string link, store.ReadLink(path.path()));
    if (IsRunEntry(link)) links.insert(name);
    if (link.empty() || IsRunEntry(link)) continue;
    // A link that leads to another folder's file is a checkpoint like any other.
    const bool leads_here = Lists(names, OwnName(link)) &&
                            (!info.ok() || path.Resolved().path() ==
                                               (root / (above + OwnName(link))).Resolved().path());
    if (!leads_here && info.ok()) continue;
    links.insert(name);
    if (!pointer.file.empty()) continue;
    pointer = {above + name, above + OwnName(link)};
    if (leads_here) continue;
    pointer.fault = absl::DataLossError(
        absl::StrCat(Quoted(path.path()), " is a link to ", Quoted(link), ", which is missing"));
  }
  return links;
}

}  // namespace shardkeep
