#include "shardkeep/dcp/engine/save_plan.h"

#include "shardkeep/planner/path_tree.h"
#include "shardkeep/planner/status.h"

namespace shardkeep {

absl::Status SavePlan::Adopt(std::string encoded_catalog, const std::vector<LeafSpec>& leaves,
                             int rank) {
  encoded = std::move(encoded_catalog);
  SK_ASSIGN_OR_RETURN(catalog, DecodeCatalog(encoded));
  PathTree mine;
  for (int i = 0; i < std::ssize(leaves); ++i) mine[mine.Insert(leaves[i].path)].leaf = i;
  leaf_of_entry.clear();
  differing.clear();
  for (int e = 0; e < std::ssize(catalog.entries); ++e) {
    const Entry& entry = catalog.entries[e];
    const int node = mine.Find(entry.path);
    leaf_of_entry.push_back(node == PathTree::kNone ? -1 : mine[node].leaf);
    if (entry.differs() && entry.tied_to < 0) differing.push_back(e);
  }
  writes = WritesOf(catalog, rank);
  return absl::OkStatus();
}

}  // namespace shardkeep
