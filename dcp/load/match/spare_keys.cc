#include "shardkeep/dcp/load/match/spare_keys.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "shardkeep/base/status.h"

namespace shardkeep {
namespace {

bool IsWantedTensor(const State& node) {
  return node.As<State::Tensor>() != nullptr || node.As<DTensor>() != nullptr;
}

bool AnyChild(const State& node, absl::FunctionRef<bool(const State&)> test) {
  if (const Map* map = node.As<Map>()) return std::ranges::any_of(*map, test, &Map::Item::value);
  return node.items() != nullptr && std::ranges::any_of(*node.items(), test);
}

bool HoldsWantedTensor(const State& node) {
  return IsWantedTensor(node) || AnyChild(node, HoldsWantedTensor);
}

// Returns whether a load goes through `node` key by key, instead of treating it as one leaf.
bool IsOpenContainer(const State& node) {
  if (const Map* map = node.As<Map>()) return !map->empty();
  return node.items() != nullptr && !node.is_plain();
}

// Follows the saved path `rest` from `start`, which is at `path`, and returns the container that
// lacks the next key. Leaves the keys that were not followed in `rest`. Returns null if the path
// leads into a leaf or an object, or if the state has all of its keys.
const State* FindLastContainer(const SavedKeys& keys, const State& start, Path path, Path& rest) {
  const State* node = &start;
  while (!rest.empty()) {
    const State* next = node->Find({rest[0]});
    if (next != nullptr) {
      path.push_back(rest[0]);
      rest.erase(rest.begin());
    } else {
      // A flat format has dotted names for what the state has nested.
      const std::string& name = rest[0].name();
      const size_t dot = name.find('.');
      path.emplace_back(name.substr(0, dot));
      if (dot != std::string::npos && !keys.HasNode(path)) next = node->Find({path.back()});
      if (next == nullptr) return node;
      rest[0] = name.substr(dot + 1);
    }
    if (!IsOpenContainer(*next)) return nullptr;
    node = next;
  }
  return nullptr;
}

// Search groups the unused entries by the container and the key that they would be added under.
// Sort then decides which groups the container takes, and which are left out and marked with
// kIntrudes, so that `on_unexpected` applies to them.
class ContainerSearch {
 public:
  explicit ContainerSearch(SavedSubtree& subtree) : subtree_(subtree) {}

  void Search(const State& start, const Path& path) {
    if (!IsOpenContainer(start)) return;
    for (auto& [entry, rest] : subtree_.Own(subtree_.keys().Subtree(path))) {
      if ((subtree_.marks()[entry] & kUsed) != 0) continue;
      const State* container = FindLastContainer(subtree_.keys(), start, path, rest);
      if (container == nullptr) continue;
      const auto [known, added] = numbers_.try_emplace({container, rest[0]}, found_.size());
      if (added) found_.push_back({const_cast<State*>(container), {rest[0]}});
      found_[known->second].entries.push_back({entry, {rest.begin() + 1, rest.end()}});
    }
  }

  void Sort(std::vector<Spare>& spares) {
    // If a map cannot take something that was saved in it, such as a sharded tensor, assume that
    // the caller wants only some of its keys.
    for (const Spare& spare : found_) {
      for (const SavedKeys::Below& below : spare.entries) {
        if (!subtree_.CanGrow(below.entry)) TraitsOf(*spare.node).takes_all = false;
      }
    }
    for (Spare& spare : found_) {
      const Traits& traits = TraitsOf(*spare.node);
      const bool only_values = std::ranges::all_of(spare.entries, [&](const SavedKeys::Below& b) {
        return subtree_.catalog().entries[b.entry].kind == EntryKind::kValue;
      });
      const bool is_map = spare.node->As<Map>() != nullptr;
      const bool has_room = is_map && !spare.path[0].is_position();
      int64_t number = 0;
      if (has_room &&
          (traits.takes_all || (only_values && (traits.has_value || spare.path[0] == kClassKey)))) {
        spares.push_back(std::move(spare));
      } else if ((!only_values || !is_map) &&
                 (traits.has_tensor ||
                  (traits.holds_tensor && absl::SimpleAtoi(spare.path[0].Text(), &number)))) {
        for (const SavedKeys::Below& below : spare.entries)
          subtree_.marks()[below.entry] |= kIntrudes;
      }
    }
  }

 private:
  struct Traits {
    // Whether the container takes everything that was saved in it.
    bool takes_all = false;
    // Whether a direct child is a plain value, and whether one is a tensor.
    bool has_value = false;
    bool has_tensor = false;
    // Whether there is a tensor at any depth, outside stateful objects.
    bool holds_tensor = false;
  };

  Traits& TraitsOf(const State& container) {
    const auto [known, added] = traits_.try_emplace(&container);
    if (added) {
      known->second = {container.is_plain(), AnyChild(container, std::mem_fn(&State::is_plain)),
                       AnyChild(container, IsWantedTensor), HoldsWantedTensor(container)};
    }
    return known->second;
  }

  SavedSubtree& subtree_;
  std::vector<Spare> found_;
  absl::flat_hash_map<std::pair<const State*, Key>, size_t> numbers_;
  absl::flat_hash_map<const State*, Traits> traits_;
};

}  // namespace

void FindSpare(SavedSubtree& subtree, FlatState::Object& object, std::vector<Spare>& spares) {
  const bool gather = object.remarks.gathers_spare;
  for (const Path& path : object.remarks.spare) {
    std::vector<SavedKeys::Below> entries = subtree.keys().Subtree(Under(&object.path, path));
    if (!gather) entries = subtree.Own(std::move(entries));
    const auto fits = [&](const SavedKeys::Below& below) {
      return !subtree.IsBesideRoot(object.path, below.entry) &&
             (gather || subtree.CanGrow(below.entry));
    };
    if (entries.empty() || !std::ranges::all_of(entries, fits)) continue;
    for (const SavedKeys::Below& below : entries) subtree.marks()[below.entry] |= kSpare;
    spares.push_back({&object.state, path, std::move(entries), gather});
  }
}

void FindSpare(SavedSubtree& subtree, const FlatState& flat, std::vector<Spare>& spares) {
  ContainerSearch search(subtree);
  if (flat.inside != nullptr) {
    search.Search(*flat.root, {});
  } else if (const Map* top = flat.root->As<Map>()) {
    for (const auto& [key, part] : *top) search.Search(part, {key});
  }
  search.Sort(spares);
}

absl::Status TakeSpare(SavedSubtree& subtree, const std::vector<Spare>& spares,
                       const std::string& marks) {
  for (const auto& [node, path, entries, gather] : spares) {
    const auto is_used = [&](const SavedKeys::Below& below) {
      return (marks[below.entry] & kUsed) != 0;
    };
    const auto is_value = [&](const SavedKeys::Below& below) {
      return subtree.catalog().entries[below.entry].kind == EntryKind::kValue;
    };
    // Another rank's tensors, or the keys of another rank's modules, are not this rank's.
    if ((gather || !std::ranges::all_of(entries, is_value)) &&
        std::ranges::any_of(entries, is_used)) {
      continue;
    }
    State& added = subtree.context().plan.changes.emplace_back(LoadPlan::Change{node, path}).state;
    SK_RETURN_IF_ERROR(subtree.Grow(entries, added, gather));
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
