#include "shardkeep/storage/foreign/torch/tree_writer.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/planner/path_tree.h"
#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/storage/foreign/torch/zip.h"

namespace shardkeep {
namespace {

using proto::Value;

// Rewrites each optimizer among the leaves into PyTorch's form. Shardkeep saves settings for each
// parameter, as {"state": {name: ...}, "settings": {name: ...}}. PyTorch expects `param_groups`, so
// the parameters with equal settings become one group.
class Regrouping {
 public:
  Regrouping(const Catalog& catalog, std::vector<TorchExportLeaf>& leaves)
      : catalog_(catalog), leaves_(leaves), gone_(leaves.size(), false) {
    for (int i = 0; i < std::ssize(leaves); ++i) tree_[tree_.Insert(leaves[i].path)].leaf = i;
  }

  void Run() {
    Path path;
    Visit(PathTree::kRoot, path);
    std::erase_if(leaves_,
                  [&](const TorchExportLeaf& leaf) { return gone_[&leaf - leaves_.data()]; });
  }

 private:
  int Child(Path path, std::initializer_list<Key> steps) const {
    path.insert(path.end(), steps);
    return tree_.Find(path);
  }

  // Returns whether each child of the node is a map of plain values with a learning rate.
  bool HoldsSettings(int node) const {
    const auto is_value = [&](int n) {
      return tree_[n].leaf >= 0 && leaves_[tree_[n].leaf].entry < 0;
    };
    const auto is_rate = [&](int n) { return tree_[n].key == "lr"; };
    return !tree_[node].children.empty() && std::ranges::all_of(tree_[node].children, [&](int n) {
      return std::ranges::all_of(tree_[n].children, is_value) &&
             std::ranges::any_of(tree_[n].children, is_rate);
    });
  }

  bool IsOptimizer(int node) const {
    bool has_settings = false;
    for (const int child : tree_[node].children) {
      const Key& key = tree_[child].key;
      has_settings |= key == "settings";
      if (key == "state" || key == "shared") continue;
      if ((key != "settings" && key != "empty_groups") || !HoldsSettings(child)) return false;
    }
    return has_settings;
  }

  // Returns whether the node `state` is the optimizer state of a tied parameter under one of its
  // later names. Such a parameter has its state under each name, and PyTorch knows only the first.
  bool IsAlias(int state, const Path& optimizer) const {
    const size_t depth = optimizer.size() + 1;
    return state != PathTree::kNone && std::ranges::any_of(tree_.LeavesUnder(state), [&](int i) {
             const int entry = leaves_[i].entry;
             if (entry < 0 || catalog_.entries[entry].shape.empty()) return false;
             // Whether the two paths first differ in the parameter's name.
             const Path& own = catalog_.entries[entry].path;
             const Path& first = catalog_.entries[catalog_.StoredAs(entry)].path;
             return std::cmp_equal(std::ranges::mismatch(own, first).in1 - own.begin(), depth);
           });
  }

  Value GroupOf(int settings) const {
    Value group;
    Value::Sequence& pairs = *group.mutable_map();
    for (const int child : tree_[settings].children) {
      pairs.add_items()->set_text(tree_[child].key.Text());
      *pairs.add_items() = leaves_[tree_[child].leaf].value;
    }
    pairs.add_items()->set_text("params");
    pairs.add_items()->mutable_list();
    return group;
  }

  void Remove(int node) {
    for (const int i : tree_.LeavesUnder(node)) gone_[i] = true;
  }

  void Regroup(const Path& path) {
    const int settings = Child(path, {"settings"});
    Value groups;
    Value::Sequence& list = *groups.mutable_list();
    std::map<std::string, Value::Sequence*> names_with;
    for (const int parameter : tree_[settings].children) {
      const Key& name = tree_[parameter].key;
      if (const int state = Child(path, {"state", name}); IsAlias(state, path)) {
        // The alias's leaves are dropped, since their data is written under the first name.
        for (const int i : tree_.LeavesUnder(state)) {
          const int entry = leaves_[i].entry;
          gone_[i] = entry < 0 || catalog_.StoredAs(entry) != entry;
        }
        continue;
      }
      Value group = GroupOf(parameter);
      Value::Sequence*& names = names_with[group.SerializeAsString()];
      if (names == nullptr) {
        Value::Sequence& pairs = *(*list.add_items() = std::move(group)).mutable_map();
        names = pairs.mutable_items(pairs.items_size() - 1)->mutable_list();
      }
      names->add_items()->set_text(name.Text());
    }
    if (const int empty = Child(path, {"empty_groups"}); empty != PathTree::kNone) {
      for (const int group : tree_[empty].children) *list.add_items() = GroupOf(group);
      Remove(empty);
    }
    // `param_groups` reuses the leaf of the first setting. If the optimizer has no `state`, an
    // empty one reuses the leaf of the last setting.
    const std::vector<int> places = tree_.LeavesUnder(settings);
    Remove(settings);
    Put(places.front(), path, "param_groups", std::move(groups));
    if (Child(path, {"state"}) == PathTree::kNone && places.size() > 1) {
      Value nothing;
      nothing.mutable_map();
      Put(places.back(), path, "state", std::move(nothing));
    }
  }

  void Put(int place, Path path, const char* key, Value value) {
    path.emplace_back(key);
    leaves_[place] = {std::move(path), -1, std::move(value)};
    gone_[place] = false;
  }

  void Visit(int node, Path& path) {
    if (IsOptimizer(node)) return Regroup(path);
    for (const int child : tree_[node].children) {
      path.push_back(tree_[child].key);
      Visit(child, path);
      path.pop_back();
    }
  }

  const Catalog& catalog_;
  std::vector<TorchExportLeaf>& leaves_;
  std::vector<bool> gone_;
  PathTree tree_;
};

bool HasTyped(const Value& value, const char* type) {
  if (value.typed().items_size() > 0 && value.typed().items(0).text() == type) return true;
  const auto has_it = [&](const Value& part) { return HasTyped(part, type); };
  return std::ranges::any_of(
      std::array{&value.list(), &value.tuple(), &value.map(), &value.typed()},
      [&](const Value::Sequence* parts) { return std::ranges::any_of(parts->items(), has_it); });
}

}  // namespace

absl::StatusOr<std::vector<TorchExportLeaf>> StockLeaves(const Contents& contents) {
  std::vector<TorchExportLeaf> leaves;
  std::vector<std::string> opaque;
  std::vector<std::string> composite;
  leaves.reserve(contents.catalog.entries.size());
  for (int e = 0; e < std::ssize(contents.catalog.entries); ++e) {
    const Entry& entry = contents.catalog.entries[e];
    const bool is_tensor = entry.kind == EntryKind::kTensor;
    TorchExportLeaf& leaf = leaves.emplace_back(TorchExportLeaf{entry.path, is_tensor ? e : -1});
    if (is_tensor) continue;
    SK_RETURN_IF_ERROR(
        Within(Quoted(entry.path), Parse(contents.values[e], "a plain value", leaf.value)));
    if (HasTyped(leaf.value, "opaque")) opaque.push_back(Quoted(entry.path));
    if (entry.path.back() == kClassKey && HasTyped(leaf.value, "class")) {
      composite.push_back(Quoted(Path(entry.path.begin(), entry.path.end() - 1)));
    }
  }
  if (!composite.empty()) {
    return absl::UnimplementedError(absl::StrCat(
        "these are objects made of tensors, which only their own classes can pickle: ",
        ListSome(composite), ". Leave them out with `drop`, or load them and use torch.save"));
  }
  if (!opaque.empty()) {
    return absl::UnimplementedError(
        absl::StrCat("these cannot be read without running their code, and so cannot be written: ",
                     ListSome(opaque), ". Leave them out with `drop`"));
  }
  Regrouping(contents.catalog, leaves).Run();
  return leaves;
}

// The archive has no `.format_version`, so that torch looks each storage up in the zip directory
// and does not compute its offset.
void AppendArchive(std::string_view pickle, std::vector<Record> storages, FramedFile& file) {
  ZipWriter zip(file);
  zip.Add("archive/data.pkl", pickle);
  zip.Add("archive/byteorder", "little");
  for (Record& storage : storages) {
    std::string name = absl::StrCat("archive/data/", storage.entry);
    zip.Add(std::move(name), std::move(storage));
  }
  zip.Add("archive/version", "3\n");
  zip.Finish();
}

void WarnOfChanged(const std::vector<std::string>& keys, Outputs& out) {
  if (keys.empty()) return;
  out.warnings.push_back(
      "these are written as plain lists, dicts, numbers or text, since torch.load does not take "
      "their types with weights_only: " +
      ListSome(keys));
}

}  // namespace shardkeep
