#include "shardkeep/dcp/engine/load_plan.h"

#include <ranges>

#include "shardkeep/planner/status.h"

namespace shardkeep {

absl::Status LoadPlan::AddValue(const Stored& stored, State& into) {
  return stored.RequestBytes(values.emplace_back(Value{stored, &into}).bytes, requests);
}

absl::Status LoadPlan::DecodeValues() {
  for (const Value& value : values) {
    SK_ASSIGN_OR_RETURN(*value.into, value.stored.Decode(value.bytes));
  }
  return absl::OkStatus();
}

absl::Status LoadPlan::Apply() {
  for (auto& [own, all] : collections) own->all() = std::move(all);
  for (Change& change : changes) {
    State* node = change.node;
    for (const Key& key : change.path) node = &(*node)[key];
    *node = std::move(change.state);
  }
  // Inner objects come first, so that an outer one finds its parts restored.
  for (FlatState& flat : std::views::reverse(states)) {
    for (FlatState::Object& opened : std::views::reverse(flat.objects)) {
      const absl::Status status =
          FromObject(Guarded([&] { return opened.object->Restore(std::move(opened.state)); }));
      const Path path = Under(flat.inside, opened.path);
      if (!status.ok()) return path.empty() ? status : Within(Quoted(path), status);
    }
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
