#include "shardkeep/storage/formats/torch_files.h"

#include <algorithm>
#include <regex>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "shardkeep/planner/path_tree.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/planner/text.h"
#include "shardkeep/storage/formats/foreign.h"
#include "shardkeep/storage/formats/torch_tree.h"

namespace shardkeep {
namespace {

using Kind = TorchLeaf::Kind;

// A leaf of one file.
struct Held {
  int rank = 0;
  int file = 0;
  std::shared_ptr<const TorchArchive> archive;
  TorchLeaf leaf;

  Foreign::Shard ShardOf(const TorchLeaf::Part& part) const {
    return {
        {rank, part.box}, file, [held = archive, tensor = part.tensor](ReadFile& from, Foreign&) {
          return held->Locate(from, tensor);
        }};
  }
};

absl::StatusOr<std::vector<Held>> AddArchive(Foreign& checkpoint, const std::string& name, int rank,
                                             const Path& base) {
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
  std::vector<Held> held;
  held.reserve(leaves->size());
  for (TorchLeaf& leaf : *leaves) held.push_back({rank, file, archive, std::move(leaf)});
  return held;
}

// Whether two ranks' whole tensors are known to have the same elements.
bool AreEqual(const Held& a, const Held& b) {
  const TorchTensor& first = a.leaf.parts[0].tensor;
  TorchTensor second = b.leaf.parts[0].tensor;
  const uint32_t crc = b.archive->CrcOf(second);
  second.storage = first.storage;
  return Volume(a.leaf.shape) == 0 ||
         (crc != 0 && crc == a.archive->CrcOf(first) && first.Identity() == second.Identity());
}

// Adds one key from the ranks that have it, in increasing order.
absl::Status AddLeaf(Foreign& checkpoint, std::vector<Held>& holders) {
  TorchLeaf& first = holders[0].leaf;
  const auto is_alike = [&](const Held& other) {
    return other.leaf.kind == first.kind && other.leaf.dtype == first.dtype &&
           other.leaf.shape == first.shape;
  };
  if (!std::ranges::all_of(holders, is_alike)) {
    checkpoint.AddValue(first.path,
                        {{holders[0].rank, OpaqueValue("of another shape on each rank")}});
    return absl::OkStatus();
  }
  const auto is_replica = [&](const Held& other) {
    return first.kind == Kind::kValue ? other.leaf.value == first.value
                                      : AreEqual(holders[0], other);
  };
  if (first.kind != Kind::kShards && std::all_of(holders.begin() + 1, holders.end(), is_replica)) {
    holders.resize(1);
  }
  if (first.kind == Kind::kValue) {
    std::vector<std::pair<int, std::string>> copies;
    copies.reserve(holders.size());
    for (Held& held : holders) copies.emplace_back(held.rank, std::move(held.leaf.value));
    checkpoint.AddValue(first.path, std::move(copies));
    return absl::OkStatus();
  }

  std::vector<std::vector<Foreign::Shard>> copies(1);
  absl::flat_hash_set<Box> taken;
  std::string identity;
  for (const Held& held : holders) {
    if (first.kind == Kind::kTensor && &held != holders.data()) copies.emplace_back();
    for (const TorchLeaf::Part& part : held.leaf.parts) {
      if (first.kind == Kind::kShards && !taken.insert(part.box).second) continue;
      copies.back().push_back(held.ShardOf(part));
      absl::StrAppend(&identity, held.file, ToString(part.box), part.tensor.Identity());
    }
  }
  if (Volume(first.shape) == 0) identity.clear();
  return checkpoint.AddTensor(first.path, first.dtype, first.shape, std::move(copies), identity);
}

// A name with the place of its rank in it.
struct RankName {
  std::string before;
  std::string after;
  // With leading zeros, or 1.
  int digits = 1;
  int world_size = 0;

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
                  static_cast<int>(rank.starts_with('0') ? rank.size() : 1), world_size};
}

absl::Status AddRankFiles(Foreign& checkpoint, const RankName& set, const Path& base) {
  std::vector<std::vector<Held>> keys;
  PathTree tree;
  for (int rank = 0; rank < set.world_size; ++rank) {
    SK_ASSIGN_OR_RETURN(std::vector<Held> leaves,
                        AddArchive(checkpoint, set.For(rank), rank, base));
    for (Held& held : leaves) {
      int& key = tree[tree.Insert(held.leaf.path)].leaf;
      if (key == PathTree::kNone || keys[key].back().rank == rank) {
        key = static_cast<int>(keys.size());
        keys.emplace_back();
      }
      keys[key].push_back(std::move(held));
    }
  }
  const std::string path = (checkpoint.summary().folder / set.For(0)).path();
  for (std::vector<Held>& holders : keys) {
    SK_RETURN_IF_ERROR(
        Within(Quoted(path) + " and the other ranks' files", AddLeaf(checkpoint, holders)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenTorchFiles(
    std::string format, const Location& folder, const std::vector<std::string>& names,
    const std::map<std::string, std::string>& homes) {
  auto checkpoint = std::make_unique<Foreign>(std::move(format), folder);
  std::map<std::string, std::string> unfound = homes;
  for (int f = 0; f < std::ssize(names); ++f) {
    SK_ASSIGN_OR_RETURN(std::vector<Held> leaves, AddArchive(*checkpoint, names[f], f, {}));
    for (Held& held : leaves) {
      const auto home = homes.find(Dotted(held.leaf.path));
      if (home != homes.end() && home->second != names[f]) continue;
      if (home != homes.end()) unfound.erase(home->first);
      const bool is_part = held.leaf.kind == Kind::kShards;
      std::vector<Held> holders = {std::move(held)};
      SK_RETURN_IF_ERROR(Within(
          Quoted(checkpoint->PathOf(f)) +
              (is_part ? " has one rank's shards, and its name does not tell the other ranks' files"
                       : ""),
          AddLeaf(*checkpoint, holders)));
    }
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
  for (const auto& [stem, set] : sets) {
    SK_RETURN_IF_ERROR(
        AddRankFiles(*checkpoint, set, sets.size() > 1 && !stem.empty() ? Path{stem} : Path()));
    world_size = std::max(world_size, set.world_size);
  }
  return Foreign::Finish(std::move(checkpoint), world_size);
}

}  // namespace shardkeep
