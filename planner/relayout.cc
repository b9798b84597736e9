#include "shardkeep/planner/relayout.h"

#include <algorithm>
#include <functional>
#include <map>
#include <queue>

namespace shardkeep {
namespace {

// Returns the first dimension that the layout cuts, or 0 if it cuts none.
int ShardedDim(const Layout& layout, const Dims& shape) {
  if (const MeshLayout* on_mesh = layout.on_mesh()) {
    const auto shard =
        std::ranges::find(on_mesh->placements, Placement::Kind::kShard, &Placement::kind);
    return shard == on_mesh->placements.end() ? 0 : shard->dim;
  }
  if (layout.table() == nullptr || layout.table()->pieces().empty()) return 0;
  const Dims& first = layout.table()->pieces()[0].box.shape;
  const auto cut = std::ranges::mismatch(first, shape).in1;
  return cut == first.end() ? 0 : static_cast<int>(cut - first.begin());
}

}  // namespace

Catalog Relayout(const Catalog& source, int world_size, bool shard_all) {
  Catalog target{world_size, source.entries, source.quirks, source.notes};
  if (world_size != source.world_size) {
    for (Entry& entry : target.entries) entry.holders = nullptr;
  }
  const Mesh mesh = Mesh::Line(world_size);
  std::map<int, std::shared_ptr<const Copies>> along;
  std::map<int, std::shared_ptr<const Copies>> whole_on;
  using Load = std::pair<int64_t, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> least_loaded;
  for (int rank = 0; rank < std::min<int64_t>(world_size, std::ssize(source.entries)); ++rank) {
    least_loaded.emplace(0, rank);
  }

  for (Entry& entry : target.entries) {
    if (entry.tied_to >= 0) {
      entry.copies = target.entries[entry.tied_to].copies;
      entry.rule = target.entries[entry.tied_to].rule;
      continue;
    }
    if (entry.kind == EntryKind::kPerRank || (entry.differs() && world_size == source.world_size)) {
      continue;
    }
    const Layout saved = entry.copies->layouts[0];
    entry.rule = {};
    if (!entry.shape.empty() && (shard_all || saved.is_sharded())) {
      const int dim = ShardedDim(saved, entry.shape);
      auto& copies = along[dim];
      if (copies == nullptr) {
        copies = std::make_shared<Copies>(Copies{{Layout(MeshLayout{mesh, {Shard(dim)}})}, {}});
      }
      entry.copies = copies;
      continue;
    }
    const auto [bytes, rank] = least_loaded.top();
    least_loaded.pop();
    least_loaded.emplace(bytes + entry.bytes(), rank);
    auto& copies = whole_on[rank];
    if (copies == nullptr) copies = std::make_shared<Copies>(Copies{{Layout(rank)}, {}});
    entry.copies = copies;
  }
  return target;
}

}  // namespace shardkeep
