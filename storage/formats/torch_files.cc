#include "shardkeep/storage/formats/torch_files.h"

#include <algorithm>
#include <regex>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/formats/rank_merge.h"
#include "shardkeep/storage/formats/torch_tree.h"

namespace shardkeep {
namespace {

using Kind = TorchLeaf::Kind;

Holding HoldingOf(int rank, int file, const std::shared_ptr<const TorchArchive>& archive,
                  TorchLeaf leaf) {
  Holding holding{rank};
  for (auto& [box, tensor] : std::exchange(leaf.parts, {})) {
    Holding::Part& part = holding.parts.emplace_back();
    part.identity = tensor.Identity();
    part.shard = {{rank, std::move(box)},
                  file,
                  [archive, view = tensor](ReadFile& from, Foreign& /*checkpoint*/) {
                    return archive->Locate(from, view);
                  }};
    if (const uint32_t crc = archive->CrcOf(tensor); crc != 0) {
      tensor.storage = absl::StrCat(crc);
      part.fingerprint = tensor.Identity();
    }
  }
  holding.leaf = std::move(leaf);
  return holding;
}

absl::StatusOr<std::vector<Holding>> AddArchive(Foreign& checkpoint, const std::string& name,
                                                int rank, const Path& base) {
  SK_ASSIGN_OR_RETURN(const int file, checkpoint.AddFile(name));
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, checkpoint.Handle(file));
  SK_RETURN_IF_ERROR(RefuseLfsPointer(*handle, checkpoint.PathOf(file)));
  const auto opened = TorchArchive::Open(*handle, {0, handle->size()});
  auto leaves = opened.ok() ? LeavesOf(*opened->graph.root, base) : opened.status();
  if (!leaves.ok()) return checkpoint.BlameAny(file, leaves.status());

  const std::shared_ptr<const TorchArchive> archive = opened->archive;
  SK_RETURN_IF_ERROR(checkpoint.AddSamplesToId(file));
  if (archive->zip() != nullptr) {
    checkpoint.AddToId(archive->zip()->id());
    checkpoint.AddChecker(
        file, [archive](ReadFile& from, Foreign&) { return archive->zip()->CheckCrcs(from); });
  }
  std::vector<Holding> held;
  held.reserve(leaves->size());
  for (TorchLeaf& leaf : *leaves) held.push_back(HoldingOf(rank, file, archive, std::move(leaf)));
  return held;
}

// A name with the place of its rank in it.
struct RankName {
  std::string before;
  std::string after;
  // With leading zeros, or 1.
  int digits = 1;
  int world_size = 0;
  // Those of this name's rank. If it has no leading zero, the lower ranks' may still have.
  int width = 1;

  std::string For(int rank) const {
    return absl::StrFormat("%s%0*d%s", before, digits, rank, after);
  }
  std::string Stem() const {
    const std::string stem =
        before.substr(0, std::min(before.rfind("world_size_"), before.rfind("rank_")));
    return stem.substr(0, stem.find_last_not_of("-_.") + 1);
  }
};

std::optional<RankName> ParseRankName(const std::string& name) {
  static const auto& rank_first = *new std::regex(R"((.*rank_)(\d{1,7})(-world_(\d{1,7})\.\w+))");
  static const auto& rank_last =
      *new std::regex(R"((.*world_size_(\d{1,7})_rank_)(\d{1,7})(\.\w+))");
  if (name.find("rank_") == std::string::npos) return std::nullopt;
  std::smatch parts;
  const bool first = std::regex_match(name, parts, rank_first);
  if (!first && !std::regex_match(name, parts, rank_last)) return std::nullopt;
  const std::string rank = parts[first ? 2 : 3];
  const int world_size = std::stoi(parts[first ? 4 : 2]);
  if (std::stoi(rank) >= world_size) return std::nullopt;
  return RankName{parts[1], parts[first ? 3 : 4],
                  static_cast<int>(rank.starts_with('0') ? rank.size() : 1), world_size,
                  static_cast<int>(rank.size())};
}

absl::Status AddRankFiles(Foreign& checkpoint, const RankName& set, const Path& base) {
  RankMerge merge;
  for (int rank = 0; rank < set.world_size; ++rank) {
    SK_ASSIGN_OR_RETURN(std::vector<Holding> leaves,
                        AddArchive(checkpoint, set.For(rank), rank, base));
    for (Holding& held : leaves) merge.Add(std::move(held));
  }
  const std::string path = (checkpoint.summary().folder / set.For(0)).path();
  return Within(Quoted(path) + " and the other ranks' files", merge.MoveTo(checkpoint));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenTorchFiles(
    std::string format, const Location& folder, const std::vector<std::string>& names,
    const std::map<std::string, std::string>& homes) {
  auto checkpoint = std::make_unique<Foreign>(std::move(format), folder);
  std::map<std::string, std::string> unfound = homes;
  for (int f = 0; f < std::ssize(names); ++f) {
    SK_ASSIGN_OR_RETURN(std::vector<Holding> leaves, AddArchive(*checkpoint, names[f], f, {}));
    RankMerge merge;
    bool has_shards = false;
    for (Holding& held : leaves) {
      const auto home = homes.find(Dotted(held.leaf.path));
      if (home != homes.end() && home->second != names[f]) continue;
      if (home != homes.end()) unfound.erase(home->first);
      has_shards |= held.leaf.kind == Kind::kShards;
      merge.Add(std::move(held));
    }
    const char* hint = " has one rank's shards, and its name does not tell the other ranks' files";
    SK_RETURN_IF_ERROR(Within(Quoted(checkpoint->PathOf(f)) + (has_shards ? hint : ""),
                              merge.MoveTo(*checkpoint)));
  }
  if (!unfound.empty()) return Misplaced(folder, *unfound.begin());
  return Foreign::Finish(std::move(checkpoint));
}

bool IsRankFile(const std::string& name) { return ParseRankName(name).has_value(); }

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenRankFiles(const Location& folder,
                                                          const std::vector<std::string>& names) {
  std::map<std::string, RankName> sets;
  for (const std::string& name : names) {
    const std::optional<RankName> parsed = ParseRankName(name);
    if (!parsed) continue;
    RankName& set = sets.try_emplace(parsed->Stem(), *parsed).first->second;
    set.digits = std::max(set.digits, parsed->digits);
    if (set.before != parsed->before || set.after != parsed->after) {
      return absl::InvalidArgumentError(absl::StrCat(
          Quoted(folder.path()), " holds the files of several saves (", Quoted(set.For(0)), " and ",
          Quoted(parsed->For(0)), "). Give the path of one"));
    }
  }
  auto checkpoint = std::make_unique<Foreign>("torch", folder);
  int world_size = 1;
  for (auto& [stem, set] : sets) {
    if (absl::IsNotFound(folder.store().Stat((folder / set.For(0)).path()).status()))
      set.digits = set.width;
    SK_RETURN_IF_ERROR(
        AddRankFiles(*checkpoint, set, sets.size() > 1 && !stem.empty() ? Path{stem} : Path()));
    world_size = std::max(world_size, set.world_size);
  }
  return Foreign::Finish(std::move(checkpoint), world_size);
}

}  // namespace shardkeep
