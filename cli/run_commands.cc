#include "shardkeep/cli/run_commands.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/cli/commands.h"
#include "shardkeep/cli/json_output.h"
#include "shardkeep/storage/run/run_listing.h"

namespace shardkeep::cli {
namespace {

std::string TimeText(std::time_t time) {
  std::tm parts{};
  std::array<char, 64> text{};
  if (::gmtime_r(&time, &parts) == nullptr) return "";
  return {text.data(), std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M:%S", &parts)};
}

std::string NotesOn(const CheckpointInfo& info) {
  std::vector<std::string> notes;
  if (info.local) notes.emplace_back("in the local tier");
  if (info.condition == Condition::kUnfinished) notes.emplace_back("unfinished");
  if (info.condition == Condition::kDamaged) notes.push_back("DAMAGED: " + info.damage);
  if (info.format != "native" && !info.format.empty()) notes.push_back("format " + info.format);
  if (info.bytes_reused > 0) {
    notes.push_back(absl::StrCat(HumanBytes(info.bytes - info.bytes_reused), " written, ",
                                 HumanBytes(info.bytes_reused), " reused"));
  }
  if (info.pinned) notes.emplace_back("pinned");
  if (info.label.epoch) notes.push_back(absl::StrCat("epoch ", *info.label.epoch));
  if (!info.label.tag.empty()) notes.push_back("tag " + Quoted(info.label.tag));
  for (const auto& [name, value] : info.label.metrics) {
    notes.push_back(absl::StrCat(Printable(name), " ", value));
  }
  return absl::StrJoin(notes, ", ");
}

std::string RunAsTable(const std::vector<CheckpointInfo>& checkpoints) {
  std::string table;
  int width = 31;
  for (const CheckpointInfo& info : checkpoints) {
    width = std::max(width, static_cast<int>(Printable(info.name).size()));
  }
  const auto add = [&](const std::string& step, const std::string& size, const std::string& time,
                       const std::string& name, const std::string& notes) {
    absl::StrAppendFormat(&table, "%9s  %10s  %-19s  %-*s  %s", step, size, time, width, name,
                          notes);
    table.resize(table.find_last_not_of(' ') + 1);
    table += '\n';
  };
  add("STEP", "SIZE", "COMMITTED (UTC)", "FOLDER", "");
  for (const CheckpointInfo& info : checkpoints) {
    add(absl::StrCat(info.label.step), IsRead(info) ? HumanBytes(info.bytes) : "",
        info.time > 0 ? TimeText(info.time) : "", Printable(info.name), NotesOn(info));
  }
  return table;
}

}  // namespace

absl::StatusOr<int> RunLs(const Location& root, const std::optional<Location>& local, bool json) {
  SK_ASSIGN_OR_RETURN(const RunListing listing, ListRun(root, local));
  const auto& [all, doubt, tier] = listing;
  if (!doubt.ok())
    std::cerr << "shardkeep: warning: a resume would fail " << doubt.message() << "\n";
  if (tier && !local) {
    std::cerr << "shardkeep: later steps may be in the local tier. To see them, add --local "
              << Quoted(tier->folder) << " on a node of the job\n";
  }
  if (json) {
    std::cout << AsJson(all);
  } else {
    std::cout << (all.empty() ? Printable(root.path()) + ": no checkpoints of a run\n"
                              : RunAsTable(all));
  }
  const bool damaged = std::ranges::count(all, Condition::kDamaged, &CheckpointInfo::condition) > 0;
  return damaged ? kDamagedOrDifferent : kFine;
}

absl::StatusOr<int> RunPrune(const Location& root, const Retention& retention,
                             const PruneOptions& options) {
  if (!retention.keep_last && !retention.keep_every && !retention.keep_best &&
      !options.unfinished && !options.local) {
    return absl::InvalidArgumentError(
        "say what to keep, with --keep-last, --keep-every or --keep-best, or give --unfinished or "
        "--local");
  }
  SK_ASSIGN_OR_RETURN(const std::vector<CheckpointInfo> going, Prune(root, retention, options));
  const char* verb = options.dry_run ? "would remove " : "removed ";
  int64_t bytes = 0;
  int64_t committed = 0;
  for (const CheckpointInfo& info : going) {
    std::cout << verb << info.name << (info.local ? " from the local tier" : "")
              << (info.sequence > 0 ? "\n" : " (unfinished)\n");
    bytes += info.bytes;
    committed += info.sequence > 0 ? 1 : 0;
  }
  std::cout << Printable(root.path()) << ": " << verb << Counted(committed, "checkpoint") << ", "
            << HumanBytes(bytes) << "\n";
  return kFine;
}

}  // namespace shardkeep::cli
