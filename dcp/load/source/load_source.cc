#include "shardkeep/dcp/load/source/load_source.h"

#include <algorithm>

#include "shardkeep/base/interner.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/state/value_codec.h"

namespace shardkeep {
namespace {

using Payloads = std::vector<std::string>;

// A subtree travels as one of these, and then its catalog or the message about the damage.
constexpr char kSound = '+';
constexpr char kDamaged = '-';

// A list of subtrees is their rows of entry, copy and text, and then the distinct texts.
class SubtreeList {
 public:
  void Add(int64_t entry, int64_t copy, const std::string& text) {
    const auto [number, added] = numbers_.Add(text);
    if (added) parts_.push_back(text);
    rows_.insert(rows_.end(), {entry, copy, number});
  }

  absl::Status Merge(const std::string& packed) {
    SK_ASSIGN_OR_RETURN(const Payloads parts, UnpackStrings(packed));
    SK_ASSIGN_OR_RETURN(const std::vector<int64_t> rows, UnpackNumbers(parts.at(0)));
    for (size_t i = 0; i < rows.size(); i += 3)
      Add(rows[i], rows[i + 1], parts.at(1 + rows[i + 2]));
    return absl::OkStatus();
  }

  std::string Pack() {
    parts_[0] = PackNumbers(rows_);
    return PackStrings(parts_);
  }

  const std::vector<int64_t>& rows() const { return rows_; }
  std::span<const std::string> texts() const { return std::span(parts_).subspan(1); }

 private:
  Interner<std::string> numbers_;
  std::vector<int64_t> rows_;
  Payloads parts_ = {""};
};

bool IsSharedAhead(const Entry& entry) {
  return entry.kind == EntryKind::kPerRank || IsTelling(entry);
}

absl::StatusOr<std::string> ReadAhead(const LeafRef& stored) {
  if (stored.leaf->kind == EntryKind::kPerRank) {
    SK_ASSIGN_OR_RETURN(const Catalog subtree, stored.ReadSubtree());
    return EncodeCatalog(subtree);
  }
  SK_ASSIGN_OR_RETURN(const std::vector<State> values, ReadValues({stored}));
  SK_ASSIGN_OR_RETURN(const EncodedValue encoded, EncodeValue(values[0]));
  return encoded.Joined();
}

}  // namespace

bool IsTelling(const Entry& entry) {
  if (entry.kind != EntryKind::kValue || entry.path.empty()) return false;
  const Key& last = entry.path.back();
  return last.name() == "param_groups" || last.name() == "param_names";
}

absl::StatusOr<LoadSource> LoadSource::Remote(Operation& operation, const Catalog& catalog,
                                              const Subtrees& known) {
  LoadSource source(catalog);
  if (std::ranges::none_of(catalog.entries, IsSharedAhead)) return source;

  SubtreeList mine;
  for (const auto& [key, subtree] : known) {
    mine.Add(key.first, key.second,
             subtree.ok() ? kSound + *subtree : kDamaged + std::string(subtree.status().message()));
  }
  const auto merge = [](const Payloads& lists) -> absl::StatusOr<std::string> {
    SubtreeList merged;
    for (const std::string& list : lists) SK_RETURN_IF_ERROR(merged.Merge(list));
    return merged.Pack();
  };
  SK_ASSIGN_OR_RETURN(const std::string answer, operation.Round(mine.Pack(), merge));
  SubtreeList all;
  SK_RETURN_IF_ERROR(all.Merge(answer));
  for (const std::string& text : all.texts()) {
    source.distinct_.emplace_back(text.substr(1));
    if (text[0] == kDamaged) source.distinct_.back() = absl::DataLossError(text.substr(1));
  }
  const std::vector<int64_t>& rows = all.rows();
  for (size_t i = 0; i < rows.size(); i += 3)
    source.subtrees_[{rows[i], rows[i + 1]}] = rows[i + 2];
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
                      operation.Announce([&] { return EncodeCatalog(*catalog); }));
  if (operation.rank() == 0) return Catalog();
  return DecodeCatalog(encoded);
}

absl::StatusOr<Subtrees> ReadSubtrees(CheckpointReader& checkpoint, Workers& workers) {
  Subtrees subtrees;
  std::vector<Subtrees::iterator> slots;
  const std::vector<Entry>& entries = checkpoint.catalog().entries;
  for (int e = 0; e < std::ssize(entries); ++e) {
    if (!IsSharedAhead(entries[e])) continue;
    for (int copy = 0; copy < std::ssize(entries[e].copies->layouts); ++copy) {
      slots.push_back(subtrees.try_emplace({e, copy}).first);
    }
  }
  SK_RETURN_IF_ERROR(workers.ForEach(std::ssize(slots), 1, [&](int64_t i) {
    auto& [key, encoded] = *slots[i];
    encoded = ReadAhead(LeafRef::Of(checkpoint, key.first, key.second));
    return absl::IsDataLoss(encoded.status()) ? absl::OkStatus() : encoded.status();
  }));
  return subtrees;
}

}  // namespace shardkeep
