#include "shardkeep/dcp/engine/load_plan.h"

#include <ranges>

#include "absl/strings/str_cat.h"
#include "shardkeep/dcp/pipeline/reader.h"
#include "shardkeep/planner/status.h"

namespace shardkeep {

absl::Status LoadPlan::AddValue(const Stored& stored, State& into) {
  return stored.RequestBytes(values.emplace_back(Value{stored, &into}).bytes, requests);
}

absl::Status LoadPlan::CheckTies(Workers& workers) const {
  const auto refuse = [](const Comparison& tie) {
    return absl::FailedPreconditionError(
        absl::StrCat(Quoted(tie.first.leaf->path), " and ", Quoted(tie.second.leaf->path),
                     " are one tensor in the state, but were saved with different values"));
  };
  for (const Comparison& tie : ties) {
    if (tie.first.leaf->dtype != tie.second.leaf->dtype) return refuse(tie);
  }
  SK_ASSIGN_OR_RETURN(const std::vector<int64_t> differences, FirstDifferences(ties, workers));
  for (size_t i = 0; i < ties.size(); ++i) {
    if (differences[i] != kNoDifference) return refuse(ties[i]);
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> LoadPlan::Read(Checkpoint& checkpoint, Workers& workers,
                                       const Backend& backend) {
  SK_ASSIGN_OR_RETURN(const ReadPlan reads, PlanReads(checkpoint, requests));
  workers.Expect(reads.bytes);
  for (const Array* target : targets) target->MarkChanged();
  SK_RETURN_IF_ERROR(ReadInParallel(checkpoint, reads, workers, &backend));
  for (const Value& value : values) {
    SK_ASSIGN_OR_RETURN(*value.into, value.stored.Decode(value.bytes));
  }
  return reads.bytes;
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
