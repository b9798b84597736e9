#include "shardkeep/storage/foreign/torch/rank_merge.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/proto/value.pb.h"

namespace shardkeep {
namespace {

using Kind = TorchLeaf::Kind;

// Returns whether the leaf is None, or a container without items.
bool IsNothing(const RankLeaf& holding) {
  proto::Value value;
  if (holding.leaf.kind != Kind::kValue || !value.ParseFromString(holding.leaf.value)) return false;
  return value.kind_case() == proto::Value::KIND_NOT_SET ||
         ((value.has_map() || value.has_list() || value.has_tuple()) &&
          value.map().items_size() + value.list().items_size() + value.tuple().items_size() == 0);
}

absl::StatusOr<bool> AreEqualParts(ForeignReader& checkpoint, const RankLeaf::Part& a,
                                   const RankLeaf::Part& b) {
  if (const std::optional<bool> told = a.print.Matches(b.print)) return *told;
  return HaveSameElements(checkpoint, a.shard, b.shard);
}

// Returns whether all ranks have the same plain value or the same whole tensor.
absl::StatusOr<bool> AreReplicas(ForeignReader& checkpoint, const std::vector<RankLeaf>& holders) {
  const RankLeaf& first = holders[0];
  for (const RankLeaf& other : std::span(holders).subspan(1)) {
    if (first.leaf.value != other.leaf.value) return false;
    if (first.parts.empty() || other.parts.empty() || Volume(first.leaf.shape) == 0) continue;
    SK_ASSIGN_OR_RETURN(const bool equal,
                        AreEqualParts(checkpoint, first.parts[0], other.parts[0]));
    if (!equal) return false;
  }
  return true;
}

absl::Status AddOpaque(ForeignReader& checkpoint, const RankLeaf& first, const char* description) {
  checkpoint.AddValue(first.leaf.path, {{first.rank, OpaqueValue(description)}});
  return absl::OkStatus();
}

absl::Status AddTensor(ForeignReader& checkpoint, const std::vector<RankLeaf>& holders) {
  const TorchLeaf& first = holders[0].leaf;
  std::vector<std::vector<ForeignReader::Shard>> copies;
  absl::flat_hash_map<Box, const RankLeaf::Part*> first_with;
  std::string identity;
  for (const RankLeaf& holding : holders) {
    if (copies.empty() || first.kind == Kind::kTensor) {
      copies.emplace_back();
      first_with.clear();
    }
    for (const RankLeaf::Part& part : holding.parts) {
      const Box& box = part.shard.piece.box;
      if (std::ranges::count(box.shape, 0) > 0) continue;
      const auto [known, added] = first_with.try_emplace(box, &part);
      if (added) {
        if (!part.identity.empty()) {
          absl::StrAppend(&identity, part.shard.file, ToString(box), part.identity);
        }
        copies.back().push_back(part.shard);
        continue;
      }
      // Shards of the same box were declared to be replicas, so they are compared only if both have
      // a CRC.
      if (part.print.crc == 0 || known->second->print.crc == 0) continue;
      SK_ASSIGN_OR_RETURN(const bool equal, AreEqualParts(checkpoint, *known->second, part));
      if (!equal) {
        return AddOpaque(checkpoint, holders[0],
                         "a shard that differs between the ranks that have it");
      }
    }
  }
  return checkpoint.AddTensor(first.path, first.dtype, first.shape, std::move(copies), identity);
}

absl::Status AddKey(ForeignReader& checkpoint, std::vector<RankLeaf>& holders) {
  // One rank's shard may be the whole tensor. The other ranks' empty shards are then dropped.
  if (std::ranges::any_of(holders,
                          [](const RankLeaf& one) { return one.leaf.kind == Kind::kTensor; })) {
    std::erase_if(holders, [](const RankLeaf& one) {
      return one.leaf.kind == Kind::kShards && one.parts.empty();
    });
  }
  const RankLeaf& first = holders[0];
  const auto is_alike = [&](const RankLeaf& other) {
    return other.leaf.kind == first.leaf.kind && other.leaf.dtype == first.leaf.dtype &&
           other.leaf.shape == first.leaf.shape;
  };
  if (!std::ranges::all_of(holders, is_alike)) {
    return AddOpaque(checkpoint, first, "of another shape on each rank");
  }
  if (first.leaf.kind != Kind::kShards) {
    SK_ASSIGN_OR_RETURN(const bool are_replicas, AreReplicas(checkpoint, holders));
    if (are_replicas) holders.resize(1);
  }
  if (first.leaf.kind != Kind::kValue) return AddTensor(checkpoint, holders);
  std::vector<std::pair<int, std::string>> copies;
  copies.reserve(holders.size());
  for (RankLeaf& holding : holders)
    copies.emplace_back(holding.rank, std::move(holding.leaf.value));
  checkpoint.AddValue(first.leaf.path, std::move(copies));
  return absl::OkStatus();
}

}  // namespace

void RankMerge::Add(RankLeaf holding) {
  int& key = tree_[tree_.Insert(holding.leaf.path)].leaf;
  // A key that one rank has twice becomes two entries, which ForeignReader::Finish refuses.
  if (key == PathTree::kNone || keys_[key].back().rank >= holding.rank) {
    key = static_cast<int>(keys_.size());
    keys_.emplace_back();
  }
  keys_[key].push_back(std::move(holding));
}

absl::Status RankMerge::MoveTo(ForeignReader& checkpoint) {
  for (std::vector<RankLeaf>& holders : keys_) {
    const bool filled_by_others = !tree_[tree_.Find(holders[0].leaf.path)].children.empty();
    if (filled_by_others && std::ranges::all_of(holders, IsNothing)) continue;
    SK_RETURN_IF_ERROR(AddKey(checkpoint, holders));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
