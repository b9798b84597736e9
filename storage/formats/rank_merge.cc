#include "shardkeep/storage/formats/rank_merge.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/planner/status.h"
#include "shardkeep/proto/value.pb.h"

namespace shardkeep {
namespace {

using Kind = TorchLeaf::Kind;

// None, or a container without items.
bool IsNothing(const Holding& holding) {
  proto::Value value;
  if (holding.leaf.kind != Kind::kValue || !value.ParseFromString(holding.leaf.value)) return false;
  return value.kind_case() == proto::Value::KIND_NOT_SET ||
         ((value.has_map() || value.has_list() || value.has_tuple()) &&
          value.map().items_size() + value.list().items_size() + value.tuple().items_size() == 0);
}

bool IsReplica(const Holding& first, const Holding& other) {
  if (first.leaf.kind == Kind::kValue) return first.leaf.value == other.leaf.value;
  if (first.parts.empty() || other.parts.empty() || Volume(first.leaf.shape) == 0) return true;
  const std::string& fingerprint = first.parts[0].fingerprint;
  return !fingerprint.empty() && fingerprint == other.parts[0].fingerprint;
}

absl::Status AddOpaque(Foreign& checkpoint, const Holding& first, const char* description) {
  checkpoint.AddValue(first.leaf.path, {{first.rank, OpaqueValue(description)}});
  return absl::OkStatus();
}

absl::Status AddTensor(Foreign& checkpoint, std::vector<Holding>& holders) {
  const TorchLeaf& first = holders[0].leaf;
  std::vector<std::vector<Foreign::Shard>> copies;
  absl::flat_hash_map<Box, std::string> fingerprints;
  std::string identity;
  for (Holding& holding : holders) {
    if (copies.empty() || first.kind == Kind::kTensor) {
      copies.emplace_back();
      fingerprints.clear();
    }
    for (auto& [shard, fingerprint, own_identity] : holding.parts) {
      if (std::ranges::count(shard.piece.box.shape, 0) > 0) continue;
      const auto [known, added] = fingerprints.try_emplace(shard.piece.box, fingerprint);
      if (!added && !fingerprint.empty() && !known->second.empty() &&
          known->second != fingerprint) {
        return AddOpaque(checkpoint, holders[0],
                         "a shard that differs between the ranks that have it");
      }
      if (!added) continue;
      if (!own_identity.empty()) {
        absl::StrAppend(&identity, shard.file, ToString(shard.piece.box), own_identity);
      }
      copies.back().push_back(std::move(shard));
    }
  }
  return checkpoint.AddTensor(first.path, first.dtype, first.shape, std::move(copies), identity);
}

absl::Status AddKey(Foreign& checkpoint, std::vector<Holding>& holders) {
  // One rank's shard may be the whole tensor, and the others' empty.
  if (std::ranges::any_of(holders,
                          [](const Holding& one) { return one.leaf.kind == Kind::kTensor; })) {
    std::erase_if(holders, [](const Holding& one) {
      return one.leaf.kind == Kind::kShards && one.parts.empty();
    });
  }
  const Holding& first = holders[0];
  const auto is_alike = [&](const Holding& other) {
    return other.leaf.kind == first.leaf.kind && other.leaf.dtype == first.leaf.dtype &&
           other.leaf.shape == first.leaf.shape;
  };
  if (!std::ranges::all_of(holders, is_alike)) {
    return AddOpaque(checkpoint, first, "of another shape on each rank");
  }
  if (first.leaf.kind != Kind::kShards &&
      std::all_of(holders.begin() + 1, holders.end(),
                  [&](const Holding& other) { return IsReplica(first, other); })) {
    holders.resize(1);
  }
  if (first.leaf.kind != Kind::kValue) return AddTensor(checkpoint, holders);
  std::vector<std::pair<int, std::string>> copies;
  copies.reserve(holders.size());
  for (Holding& holding : holders) copies.emplace_back(holding.rank, std::move(holding.leaf.value));
  checkpoint.AddValue(first.leaf.path, std::move(copies));
  return absl::OkStatus();
}

}  // namespace

void RankMerge::Add(Holding holding) {
  int& key = tree_[tree_.Insert(holding.leaf.path)].leaf;
  // A key that one rank has twice is left for the checkpoint to refuse.
  if (key == PathTree::kNone || keys_[key].back().rank >= holding.rank) {
    key = static_cast<int>(keys_.size());
    keys_.emplace_back();
  }
  keys_[key].push_back(std::move(holding));
}

absl::Status RankMerge::MoveTo(Foreign& checkpoint) {
  for (std::vector<Holding>& holders : keys_) {
    const bool filled_by_others = !tree_[tree_.Find(holders[0].leaf.path)].children.empty();
    if (filled_by_others && std::ranges::all_of(holders, IsNothing)) continue;
    SK_RETURN_IF_ERROR(AddKey(checkpoint, holders));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
