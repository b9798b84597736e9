#include "shardkeep/storage/foreign/torch/file_reader.h"

#include <algorithm>
#include <climits>
#include <regex>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/foreign/torch/archive_file.h"
#include "shardkeep/storage/foreign/torch/script_reader.h"
#include "shardkeep/storage/foreign/torch/xla_reader.h"

namespace shardkeep {
namespace {

using Kind = TorchLeaf::Kind;

constexpr int kManyRanks = 1 << 16;

// Replaces each of torch_xla's references with the tensor that it stands for. Each such tensor is a
// file of its own, in the folder `name`.tensors. The opened files are added to `sources`.
absl::Status FollowReferences(ForeignReader& checkpoint, const std::string& name,
                              std::vector<TorchLeaf>& leaves,
                              std::map<int64_t, ArchiveFile>& sources) {
  const std::string folder = checkpoint.Enter("");
  checkpoint.Enter(folder + name + ".tensors/");
  const absl::Cleanup leave = [&] { checkpoint.Enter(folder); };
  for (TorchLeaf& leaf : leaves) {
    if (leaf.kind != Kind::kReference) continue;
    ArchiveFile& source = sources[leaf.reference];
    if (source.archive != nullptr) {
      return checkpoint.Blame(source.file, absl::DataLossError("two keys refer to it"));
    }
    SK_ASSIGN_OR_RETURN(const pickle::Graph graph,
                        source.Open(checkpoint, absl::StrCat("tensor_", leaf.reference, ".pt")));
    absl::StatusOr<std::optional<TorchTensor>> tensor = TorchTensor::Of(*graph.root);
    SK_RETURN_IF_ERROR(checkpoint.Blame(source.file, tensor.status()));
    std::optional<TorchTensor>& dense = *tensor;
    if (!dense) return checkpoint.Blame(source.file, absl::DataLossError("it has no tensor"));
    leaf.Hold(*std::move(dense));
  }
  return absl::OkStatus();
}

absl::StatusOr<TorchTree> TreeOfFile(ForeignReader& checkpoint, const ArchiveFile& source,
                                     pickle::Graph& graph, const Path& base) {
  if (!source.archive->is_script()) return TreeOf(graph, base);
  SK_ASSIGN_OR_RETURN(const std::shared_ptr<ReadFile> handle, checkpoint.Handle(source.file));
  SK_ASSIGN_OR_RETURN(TorchTree tree, ScriptTreeOf(*source.archive, *handle, graph, base));
  if (!tree.leaves.empty() && tree.leaves.back().path[0] == kScriptPart) {
    checkpoint.quirks().side_parts.emplace_back(kScriptPart);
  }
  return tree;
}

// Adds the file `name` to the checkpoint, and returns its leaves as those of `rank`.
absl::StatusOr<std::vector<RankLeaf>> AddArchive(ForeignReader& checkpoint, const std::string& name,
                                                 int rank, const Path& base) {
  // The archives of torch_xla's references by their numbers, and under -1 the file's own archive.
  std::map<int64_t, ArchiveFile> sources;
  SK_ASSIGN_OR_RETURN(pickle::Graph graph, sources[-1].Open(checkpoint, name));
  const int file = sources[-1].file;
  SK_RETURN_IF_ERROR(checkpoint.AddSamplesToId(file));
  absl::StatusOr<TorchTree> tree = TreeOfFile(checkpoint, sources[-1], graph, base);
  if (!tree.ok()) return checkpoint.BlameAny(file, tree.status());
  absl::StatusOr<std::vector<TorchLeaf>> leaves = std::move(tree->leaves);
  SK_RETURN_IF_ERROR(FollowReferences(checkpoint, name, *leaves, sources));
  if (const pickle::Node& metadata = graph.root->Entry("shard_metadata");
      !metadata.Entry("shard_info").is_none()) {
    Path own = base;
    own.emplace_back("shard_metadata");
    std::erase_if(*leaves, [&](const TorchLeaf& leaf) {
      return std::ranges::mismatch(own, leaf.path).in1 == own.end();
    });
    leaves = UnshardXla(graph, *std::move(leaves));
  } else {
    // The notes of a torch_xla file are dropped, since they have its wrappers' names in them.
    checkpoint.AddNotes(std::move(tree->notes));
  }
  if (!leaves.ok()) return checkpoint.BlameAny(file, leaves.status());
  std::vector<RankLeaf> held;
  held.reserve(leaves->size());
  for (TorchLeaf& leaf : *leaves) {
    const ArchiveFile& source = sources[leaf.reference];
    held.push_back(source.HoldingOf(rank, std::move(leaf)));
  }
  return held;
}

// The pattern of the names in a set of per-rank files: `before`, the rank, and `after`.
struct RankName {
  std::string before;
  std::string after;
  // The width to which the rank is padded with zeros, or 1 if the name shows no padding.
  int digits = 1;
  int world_size = 0;
  // The number of digits of the rank in the name that was parsed. Rank 12 shows no padding, but the
  // lower ranks may still be padded to this width.
  int width = 1;

  std::string For(int rank) const {
    return absl::StrFormat("%s%0*d%s", before, digits, rank, after);
  }
  // Returns what the name says besides the rank and the world size: its start, or else the word at
  // its end. That is "model" for model_world_size_4_rank_0.pt, and "optimizer" for
  // rank0-of-4-optimizer.pt.
  std::string Stem() const {
    std::string stem =
        before.substr(0, std::min(before.rfind("world_size_"), before.rfind("rank")));
    stem.erase(stem.find_last_not_of("-_.") + 1);
    const size_t word = after.starts_with("-of-") ? after.find('-', 4) : std::string::npos;
    if (!stem.empty() || word == std::string::npos) return stem;
    return after.substr(word + 1, after.rfind('.') - word - 1);
  }
};

std::optional<RankName> ParseRankName(const std::string& name) {
  static const auto& rank_first =
      *new std::regex(R"((.*rank[-_]?)(\d{1,9})(-(?:world_|of-)(\d{1,9})(?:-\w+)?\.\w+))");
  static const auto& rank_last =
      *new std::regex(R"((.*world_size_(\d{1,7})_rank_)(\d{1,7})(\.\w+))");
  if (name.ends_with(".safetensors") || name.ends_with(".json")) return std::nullopt;
  if (name.find("rank") == std::string::npos || name.size() > NAME_MAX) return std::nullopt;
  std::smatch parts;
  const bool first = std::regex_match(name, parts, rank_first);
  if (!first && !std::regex_match(name, parts, rank_last)) return std::nullopt;
  const std::string rank = parts[first ? 2 : 3];
  const int world_size = std::stoi(parts[first ? 4 : 2]);
  if (std::stoi(rank) >= world_size || world_size > kMaxRanks) return std::nullopt;
  return RankName{parts[1], parts[first ? 3 : 4],
                  static_cast<int>(rank.starts_with('0') ? rank.size() : 1), world_size,
                  static_cast<int>(rank.size())};
}

}  // namespace

absl::Status AddTorchFiles(ForeignReader& checkpoint, const std::map<int, std::string>& by_rank,
                           const Path& base) {
  const auto first = static_cast<int>(checkpoint.summary().files.size());
  RankMerge merge;
  for (const auto& [rank, name] : by_rank) {
    SK_ASSIGN_OR_RETURN(std::vector<RankLeaf> leaves, AddArchive(checkpoint, name, rank, base));
    for (RankLeaf& held : leaves) merge.Add(std::move(held));
    checkpoint.AddRank(rank);
  }
  return Within(
      Quoted(checkpoint.PathOf(first)) + (by_rank.size() > 1 ? " and the other ranks' files" : ""),
      merge.MoveTo(checkpoint));
}

absl::Status AddWholeTorchFiles(ForeignReader& checkpoint, const std::vector<std::string>& names,
                                const std::map<std::string, std::string>& homes) {
  std::map<std::string, std::string> unfound = homes;
  for (int f = 0; f < std::ssize(names); ++f) {
    SK_ASSIGN_OR_RETURN(std::vector<RankLeaf> leaves, AddArchive(checkpoint, names[f], f, {}));
    RankMerge merge;
    bool has_shards = false;
    for (RankLeaf& held : leaves) {
      const auto home = homes.find(Dotted(held.leaf.path));
      if (home != homes.end() && home->second != names[f]) continue;
      if (home != homes.end()) unfound.erase(home->first);
      has_shards |= held.leaf.kind == Kind::kShards;
      merge.Add(std::move(held));
    }
    const char* hint = " has one rank's shards, and its name does not tell the other ranks' files";
    SK_RETURN_IF_ERROR(
        Within(Quoted((checkpoint.summary().folder / names[f]).path()) + (has_shards ? hint : ""),
               merge.MoveTo(checkpoint)));
  }
  if (!unfound.empty()) return Misplaced(checkpoint.summary().folder, *unfound.begin());
  return absl::OkStatus();
}

bool IsRankFile(const std::string& name) { return ParseRankName(name).has_value(); }

absl::Status AddRankFiles(ForeignReader& checkpoint, const std::vector<std::string>& names) {
  const Location& folder = checkpoint.summary().folder;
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
  for (auto& [stem, set] : sets) {
    if (absl::IsNotFound(folder.store().Stat((folder / set.For(0)).path()).status()))
      set.digits = set.width;
    std::map<int, std::string> by_rank;
    for (int rank = 0; rank < set.world_size; ++rank) {
      by_rank[rank] = set.For(rank);
      // A name may claim millions of ranks, so a long list stops at the first file that is missing.
      if (rank >= kManyRanks &&
          absl::IsNotFound(folder.store().Stat((folder / by_rank[rank]).path()).status()))
        break;
    }
    SK_RETURN_IF_ERROR(
        AddTorchFiles(checkpoint, by_rank, sets.size() > 1 && !stem.empty() ? Path{stem} : Path()));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
