#include "shardkeep/planner/catalog.h"

#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/planner/path_tree.h"

namespace shardkeep {
namespace {

absl::Status CheckIsTree(const std::vector<Entry>& entries) {
  PathTree tree;
  for (const Entry& entry : entries) {
    if (entry.path.empty() || entry.path.size() > kMaxDepth) {
      return absl::InvalidArgumentError(
          absl::StrCat("a key is nested more than ", kMaxDepth, " deep"));
    }
    SK_RETURN_IF_ERROR(tree.Attach(entry.path, 0));
  }
  return tree.Validate();
}

// Turns each list that skips a position into a map whose keys are the positions.
void UnlistGaps(std::vector<Entry>& entries) {
  PathTree tree;
  for (const Entry& entry : entries) tree.Insert(entry.path);
  absl::flat_hash_map<int, bool> has_gap;
  for (Entry& entry : entries) {
    Path parent;
    for (Key& key : std::span(entry.path).first(std::min(entry.path.size(), kMaxDepth))) {
      const int node = tree.Find(parent);
      const PathTree::Children& children = tree[node].children;
      const auto is_beyond = [&](int child) {
        return tree[child].key.number() >= std::ssize(children);
      };
      if (!has_gap.contains(node)) has_gap[node] = std::ranges::any_of(children, is_beyond);
      parent.push_back(key);
      if (key.is_position() && has_gap[node]) key = Key(key.number());
    }
  }
}

}  // namespace

absl::Status MakeTree(std::vector<Entry>& entries) {
  if (CheckIsTree(entries).ok()) return absl::OkStatus();
  UnlistGaps(entries);
  return CheckIsTree(entries);
}

std::string Describe(EntryKind kind, DType dtype, const Dims& shape) {
  if (kind == EntryKind::kTensor) return absl::StrCat(ToString(dtype), " ", ToString(shape));
  return kind == EntryKind::kValue ? "a plain value" : "a per-rank value";
}

bool IsInterchangeable(const Entry& entry) {
  if (entry.kind != EntryKind::kTensor || entry.interchangeable) return true;
  // A plain state_dict does not say which tensors are buffers, so BatchNorm's are known by name.
  const std::string name = "." + Dotted(entry.path);
  return name.ends_with(".running_mean") || name.ends_with(".running_var") ||
         name.ends_with(".num_batches_tracked");
}

absl::Status RefuseDiffering(const std::vector<std::string>& keys) {
  return absl::FailedPreconditionError(absl::StrCat(
      "the ranks had different contents under ", ListSome(keys),
      ", so no one copy stands for all. Save a part of a larger tensor as Sharded (a DTensor in "
      "C++), and each rank's own state as PerRank. To take the lowest rank's copy, give "
      "on_differing=\"first\""));
}

int WriterCount(const Catalog& catalog) {
  int count = catalog.world_size;
  for (const Entry& entry : catalog.entries) {
    count = std::max(count, entry.copies->layouts.back().lowest_rank() + 1);
  }
  return count;
}

int CopyHeldBy(const Entry& entry, int rank) {
  // There can be a whole copy for every rank. The binary search finds such a copy at once, and the
  // loop goes further back only for copies that are spread over ranks.
  const std::vector<Layout>& layouts = entry.copies->layouts;
  auto copy = std::ranges::upper_bound(layouts, rank, {}, &Layout::lowest_rank);
  while (copy != layouts.begin()) {
    if ((--copy)->Includes(rank)) return static_cast<int>(copy - layouts.begin());
  }
  return -1;
}

void AddWrites(const Entry& entry, int number, int rank, std::vector<Write>& writes) {
  const int copy = entry.tied_to < 0 ? CopyHeldBy(entry, rank) : -1;
  if (copy < 0) return;
  for (Box& box : entry.copies->layouts[copy].WrittenBy(entry.shape, entry.rule, rank)) {
    writes.push_back({number, std::move(box)});
  }
}

std::vector<Write> WritesOf(const Catalog& catalog, int rank) {
  std::vector<Write> writes;
  for (int e = 0; e < std::ssize(catalog.entries); ++e)
    AddWrites(catalog.entries[e], e, rank, writes);
  return writes;
}

int OwnCopy(const Entry& entry, int rank, const MeshLayout* wanted) {
  const int own = CopyHeldBy(entry, rank);
  const std::optional<Dims> mine =
      wanted == nullptr ? std::nullopt : wanted->mesh.CoordinateOf(rank);
  if (own < 0 || !mine) return own;
  // Check that the copy includes the rank's partners: the ranks that hold the other shards of the
  // same replica in `wanted`.
  const Dims together = wanted->AxesOf(Placement::Kind::kShard);
  Dims step(together.size(), 0);
  do {
    Dims partner = step;
    for (size_t axis = 0; axis < together.size(); ++axis) {
      if (together[axis] == 1) partner[axis] = (*mine)[axis];
    }
    if (!entry.copies->layouts[own].Includes(wanted->mesh.RankAt(partner))) return -1;
  } while (NextCoordinate(together, step));
  return own;
}

}  // namespace shardkeep
