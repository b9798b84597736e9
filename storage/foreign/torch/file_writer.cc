// Implements LayOutTorchFile of export_layout.h, which dcp/export/exporter.cc calls: pickles the
// whole state as one archive of torch.save.
#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/planner/path_tree.h"
#include "shardkeep/storage/foreign/torch/pickle_writer.h"
#include "shardkeep/storage/foreign/torch/state_dicts.h"
#include "shardkeep/storage/foreign/torch/tree_writer.h"

namespace shardkeep {
namespace {

// Pickles a tree of leaves, and collects the records of the storages that the pickle refers to.
struct TreeWriter {
  void Add(int node) {
    if (tree[node].leaf != PathTree::kNone) return AddLeaf(leaves[tree[node].leaf]);
    PathTree::Children children = tree[node].children;
    const Key::Kind kind = children.empty() ? Key::Kind::kName : tree[children[0]].key.kind();
    const auto items = [&] {
      for (const int child : children) {
        const Key& key = tree[child].key;
        if (key.kind() == Key::Kind::kName) pickle.Text(key.name());
        if (key.kind() == Key::Kind::kNumber) pickle.Integer(key.number());
        Add(child);
      }
    };
    if (const auto found = state_dicts.find(node); found != state_dicts.end()) {
      return pickle.StateDict(items, [&] { AddMetadata(found->second); });
    }
    if (kind < Key::Kind::kListIndex) return pickle.Dict(items);
    std::ranges::sort(children, {}, [&](int child) { return tree[child].key.number(); });
    return kind == Key::Kind::kListIndex ? pickle.List(items) : pickle.Tuple(items);
  }

  void AddMetadata(const ModuleFacts& modules) {
    for (const auto& [module, facts] : modules) {
      pickle.Text(module);
      pickle.Value(facts);
      if (pickle.TakeChanged()) changed.push_back("the metadata of module " + Quoted(module));
    }
  }

  void AddLeaf(const TorchExportLeaf& leaf) {
    if (leaf.entry < 0) {
      pickle.Value(leaf.value);
    } else {
      const Entry& entry = catalog.entries[leaf.entry];
      pickle.Tensor(entry.dtype, entry.shape, absl::StrCat(catalog.StoredAs(leaf.entry)));
      if (entry.tied_to < 0) storages.push_back(WholeOf(catalog, leaf.entry));
    }
    if (pickle.TakeChanged()) changed.push_back(Quoted(leaf.path));
  }

  const Catalog& catalog;
  const std::vector<TorchExportLeaf>& leaves;
  PathTree tree;
  std::map<int, ModuleFacts> state_dicts;
  PickleWriter pickle;
  std::vector<Record> storages;
  std::vector<std::string> changed;
};

}  // namespace

absl::Status LayOutTorchFile(const Contents& contents, Outputs& out) {
  if (contents.process != 0) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(const std::vector<TorchExportLeaf> leaves, StockLeaves(contents));
  TreeWriter writer{contents.catalog, leaves};
  for (int i = 0; i < std::ssize(leaves); ++i) {
    SK_RETURN_IF_ERROR(writer.tree.Attach(leaves[i].path, i));
  }
  SK_ASSIGN_OR_RETURN(writer.state_dicts, FindStateDicts(writer.tree, contents.catalog.notes));
  writer.Add(PathTree::kRoot);
  WarnOfChanged(writer.changed, out);
  auto file = std::make_unique<FramedFile>(kOnlyFile);
  AppendArchive(std::move(writer.pickle).Finish(), std::move(writer.storages), *file);
  out.files.push_back(std::move(file));
  return absl::OkStatus();
}

}  // namespace shardkeep
