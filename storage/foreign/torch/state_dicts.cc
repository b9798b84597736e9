#include "shardkeep/storage/foreign/torch/state_dicts.h"

#include "shardkeep/base/status.h"
#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/storage/foreign/module_notes.h"

namespace shardkeep {

absl::StatusOr<std::map<int, ModuleFacts>> FindStateDicts(const PathTree& tree,
                                                          const std::vector<Note>& notes) {
  std::map<int, ModuleFacts> noted;
  for (const Note& note : notes) {
    if (note.topic != kModuleTopic) continue;
    Path holder = note.path;
    while (!holder.empty() && tree.Find(holder) == PathTree::kNone) holder.pop_back();
    const std::string module = Dotted({note.path.begin() + std::ssize(holder), note.path.end()});
    proto::Value& facts = noted[holder.empty() ? PathTree::kRoot : tree.Find(holder)][module];
    SK_RETURN_IF_ERROR(Within(Quoted(note.path), Parse(note.value, "a module's version", facts)));
  }
  proto::Value first;
  SK_RETURN_IF_ERROR(Parse(FirstVersion(), "a module's version", first));
  std::map<int, ModuleFacts> found;
  for (const auto& [node, given] : noted) {
    ModuleFacts all = given;
    // If all of a module's keys were left out of the export, its note does not make the enclosing
    // map a state_dict.
    bool is_state_dict = false;
    for (const int child : tree[node].children) {
      if (tree[child].key.kind() != Key::Kind::kName) continue;
      for (const std::string_view module : ModulesAbove(tree[child].key.name())) {
        is_state_dict |= given.contains(std::string(module));
        all.try_emplace(std::string(module), first);
      }
    }
    if (is_state_dict) found[node] = std::move(all);
  }
  return found;
}

}  // namespace shardkeep
