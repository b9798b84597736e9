#include "shardkeep/dcp/load/source/load_source.h"

#include <algorithm>

#include "shardkeep/base/interner.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/state/value_codec.h"
#include "shardkeep/proto/calls.pb.h"

namespace shardkeep {
namespace {

// Builds a SubtreeList, in which equal texts are stored once.
struct SubtreeListBuilder {
  void Add(int entry, int copy, const std::string& text, bool damaged) {
    const auto [number, added] = numbers.Add({text, damaged});
    if (added) {
      list.add_texts(text);
      list.add_damaged(damaged);
    }
    list.add_entries(entry);
    list.add_copies(copy);
    list.add_text_of(number);
  }

  proto::SubtreeList list;
  Interner<std::pair<std::string, bool>> numbers;
};

absl::StatusOr<std::string> ReadEncoded(const LeafRef& stored) {
  if (stored.leaf->kind == EntryKind::kPerRank) {
    SK_ASSIGN_OR_RETURN(const Catalog subtree, stored.ReadSubtree());
    return EncodeCatalog(subtree);
  }
  SK_ASSIGN_OR_RETURN(const std::vector<State> values, ReadValues({stored}));
  SK_ASSIGN_OR_RETURN(const EncodedValue encoded, EncodeValue(values[0]));
  return encoded.Joined();
}

}  // namespace

bool IsParamGroups(const Entry& entry) {
  if (entry.kind != EntryKind::kValue || entry.path.empty()) return false;
  const Key& last = entry.path.back();
  return last.name() == "param_groups" || last.name() == "param_names";
}

bool IsSharedAhead(const Entry& entry) {
  return entry.kind == EntryKind::kPerRank || IsParamGroups(entry);
}

absl::StatusOr<LoadSource> LoadSource::Remote(Operation& operation, const Catalog& catalog,
                                              const Subtrees& known) {
  LoadSource source(catalog);
  if (std::ranges::none_of(catalog.entries, IsSharedAhead)) return source;

  SubtreeListBuilder mine;
  for (const auto& [key, subtree] : known) {
    mine.Add(key.first, key.second, subtree.value_or(std::string(subtree.status().message())),
             !subtree.ok());
  }
  const auto merge = [](const std::vector<proto::SubtreeList>& lists) {
    SubtreeListBuilder merged;
    for (const proto::SubtreeList& list : lists) {
      for (int i = 0; const int text : list.text_of()) {
        merged.Add(list.entries(i), list.copies(i), list.texts(text), list.damaged(text));
        ++i;
      }
    }
    return std::move(merged.list);
  };
  SK_ASSIGN_OR_RETURN(const auto all, operation.Round<proto::SubtreeList>(mine.list, merge));
  for (int i = 0; i < all.texts_size(); ++i) {
    source.distinct_.emplace_back(all.texts(i));
    if (all.damaged(i)) source.distinct_.back() = absl::DataLossError(all.texts(i));
  }
  for (int i = 0; i < all.entries_size(); ++i)
    source.subtrees_[{all.entries(i), all.copies(i)}] = all.text_of(i);
  return source;
}

absl::StatusOr<Catalog> LoadSource::SubtreeOf(const LeafRef& holder) const {
  if (checkpoint_ != nullptr) return holder.ReadSubtree();
  const absl::StatusOr<std::string>& encoded = distinct_[subtrees_.at({holder.entry, holder.copy})];
  if (!encoded.ok()) return encoded.status();
  return DecodeCatalog(*encoded);
}

absl::StatusOr<State> LoadSource::Tell(const LeafRef& value) const {
  if (checkpoint_ != nullptr) {
    SK_ASSIGN_OR_RETURN(std::vector<State> values, ReadValues({value}));
    return std::move(values[0]);
  }
  const auto found = subtrees_.find({value.entry, value.copy});
  if (value.part > 0 || found == subtrees_.end()) return State();
  SK_RETURN_IF_ERROR(distinct_[found->second].status());
  return value.Decode(*distinct_[found->second]);
}

absl::StatusOr<Catalog> ShareCatalog(Operation& operation, const Catalog* catalog) {
  SK_ASSIGN_OR_RETURN(const std::string encoded,
                      operation.Announce<std::string>([&] { return EncodeCatalog(*catalog); }));
  if (operation.rank() == 0) return Catalog();
  return DecodeCatalog(encoded);
}

absl::StatusOr<Subtrees> ReadSubtrees(CheckpointReader& checkpoint, Workers& workers,
                                      const std::function<bool(int writer)>& is_wanted) {
  Subtrees subtrees;
  std::vector<Subtrees::iterator> slots;
  const std::vector<Entry>& entries = checkpoint.catalog().entries;
  for (int e = 0; e < std::ssize(entries); ++e) {
    if (!IsSharedAhead(entries[e])) continue;
    for (int copy = 0; copy < std::ssize(entries[e].copies->layouts); ++copy) {
      if (is_wanted && !is_wanted(LeafRef::Of(checkpoint, e, copy).writer())) continue;
      slots.push_back(subtrees.try_emplace({e, copy}).first);
    }
  }
  SK_RETURN_IF_ERROR(workers.ForEach(std::ssize(slots), 1, [&](int64_t i) {
    auto& [key, encoded] = *slots[i];
    encoded = ReadEncoded(LeafRef::Of(checkpoint, key.first, key.second));
    return absl::IsDataLoss(encoded.status()) ? absl::OkStatus() : encoded.status();
  }));
  return subtrees;
}

}  // namespace shardkeep
