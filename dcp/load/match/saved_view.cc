#include "shardkeep/dcp/load/match/saved_view.h"

#include "absl/container/flat_hash_set.h"
#include "shardkeep/base/status.h"
#include "shardkeep/storage/foreign/module_notes.h"

namespace shardkeep {
namespace {

// Returns the version to assume for a module among `entries` that has no note. The answer depends
// on the entries, because one checkpoint may have state_dicts with notes beside tensors whose
// versions are unknown.
Saved::Versions VersionsOf(const Catalog& catalog, const std::vector<SavedKeys::Below>& entries) {
  absl::flat_hash_set<std::string> noted;
  for (const Note& note : catalog.notes) {
    if (note.topic == kModuleTopic) noted.insert(Dotted(note.path));
  }
  for (size_t i = 0; !noted.empty() && i < entries.size(); ++i) {
    const std::string name = Dotted(catalog.entries[entries[i].entry].path);
    for (const std::string_view module : ModulesAbove(name)) {
      if (noted.contains(std::string(module))) return Saved::Versions::kFirst;
    }
  }
  return catalog.quirks.lacks_versions ? Saved::Versions::kNone : Saved::Versions::kUnknown;
}

}  // namespace

Saved SavedFor(SavedSubtree& subtree, const Path* inside, const Path& path,
               const std::function<bool(const Path&)>& skip) {
  const auto under = [&subtree, &path](const Path& below) {
    std::vector<SavedKeys::Below> found = subtree.keys().Subtree(Under(&path, below));
    std::erase_if(
        found, [&](const SavedKeys::Below& one) { return subtree.IsBesideRoot(path, one.entry); });
    return found;
  };
  KeyRules& rules = subtree.context().rules;
  std::vector<SavedKeys::Below> own = under({});
  Saved saved{.forgives_mismatch = rules.ForgivesMismatch(),
              .notes = subtree.keys().NotesUnder(path),
              .versions = VersionsOf(subtree.catalog(), own)};
  const auto describe = [&subtree, &rules, inside](int entry,
                                                   Path rest) -> std::optional<SavedTensor> {
    const Entry& tensor = subtree.catalog().entries[entry];
    if (tensor.kind != EntryKind::kTensor) return std::nullopt;
    return SavedTensor{std::move(rest), tensor.dtype, tensor.shape,
                       rules.LeewayFor(inside, *subtree.keys().PathOf(entry))};
  };
  for (auto& [entry, rest] : own) {
    if (auto tensor = describe(entry, std::move(rest))) saved.tensors.push_back(*std::move(tensor));
  }
  saved.has = [under, &rules, inside, &path](const Path& below) {
    return !under(below).empty() || rules.OverrideFor(inside, Under(&path, below)) != nullptr;
  };
  saved.leaves_out = [&skip, &path](const Path& below) {
    return skip && skip(Under(&path, below));
  };
  saved.leaves = [&subtree, under, describe](const Path& below, bool only_own) {
    std::vector<std::pair<Path, std::optional<SavedTensor>>> leaves;
    for (const auto& [entry, rest] : under(below)) {
      if (only_own && subtree.IsOfOthers(entry)) continue;
      leaves.emplace_back(rest, describe(entry, Under(&below, rest)));
    }
    return leaves;
  };
  using Told = std::vector<std::pair<Path, State>>;
  saved.tell = [&subtree, under](const Path& below) -> absl::StatusOr<Told> {
    Told told;
    for (auto& [entry, rest] : under(below)) {
      if (!IsParamGroups(subtree.catalog().entries[entry])) continue;
      SK_ASSIGN_OR_RETURN(State value, subtree.Tell(entry));
      told.emplace_back(std::move(rest), std::move(value));
    }
    return told;
  };
  return saved;
}

}  // namespace shardkeep
