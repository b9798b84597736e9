#include "shardkeep/planner/catalog.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace shardkeep {

std::string Describe(EntryKind kind, DType dtype, const Dims& shape) {
  if (kind == EntryKind::kTensor) return absl::StrCat(ToString(dtype), " ", ToString(shape));
  return kind == EntryKind::kValue ? "a plain value" : "a per-rank value";
}

int CopyHeldBy(const Entry& entry, int rank) {
  // Whole copies, of which there can be one for every rank, are found at the first step.
  const std::vector<Layout>& layouts = entry.copies->layouts;
  auto copy = std::ranges::upper_bound(layouts, rank, {}, &Layout::lowest_rank);
  while (copy != layouts.begin()) {
    if ((--copy)->Includes(rank)) return static_cast<int>(copy - layouts.begin());
  }
  return -1;
}

std::vector<Write> WritesOf(const Catalog& catalog, int rank) {
  std::vector<Write> writes;
  for (int e = 0; e < std::ssize(catalog.entries); ++e) {
    const Entry& entry = catalog.entries[e];
    const int copy = entry.tied_to < 0 ? CopyHeldBy(entry, rank) : -1;
    if (copy < 0) continue;
    for (Box& box : entry.copies->layouts[copy].WrittenBy(entry.shape, entry.rule, rank)) {
      writes.push_back({e, std::move(box)});
    }
  }
  return writes;
}

int ChooseCopy(const Catalog& catalog, const Entry& entry, int rank, int world_size) {
  if (!entry.differs() || world_size != catalog.world_size) return 0;
  return std::max(0, CopyHeldBy(entry, rank));
}

}  // namespace shardkeep
