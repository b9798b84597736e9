#include "shardkeep/dcp/load/match/load_plan.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/status.h"
#include "shardkeep/dcp/state/value_codec.h"

namespace shardkeep {

namespace {

// A stateful object's place in the order of restoring. Objects are restored in the order of their
// keys, each after the objects that it holds.
struct Turn {
  Path path;
  FlatState::Object* opened = nullptr;
  // Greater for an object that lies within another one of the same path.
  int nesting = 0;

  bool operator<(const Turn& other) const {
    const auto [mine, theirs] = std::ranges::mismatch(path, other.path);
    if (mine != path.end() && theirs != other.path.end()) return Precedes({*mine}, {*theirs});
    return std::pair(path.size(), nesting) > std::pair(other.path.size(), other.nesting);
  }
};

}  // namespace

std::optional<Region> LoadPlan::Fit(Region region, const Dims& saved, Padding padding) {
  // A dimension that only the region or only the saved tensor has is a trailing one of extent 1.
  region.box.offset.resize(saved.size(), 0);
  region.box.shape.resize(saved.size(), 1);
  region.strides.resize(saved.size(), 1);
  alignas(16) static constinit std::array<std::byte, 16> zero{};
  Box rest = region.box;
  for (size_t d = 0; d < saved.size(); ++d) {
    const int64_t inside = std::clamp<int64_t>(saved[d] - rest.offset[d], 0, rest.shape[d]);
    Box beyond = rest;
    beyond.offset[d] += inside;
    beyond.shape[d] -= inside;
    if (padding == Padding::kZeros && beyond.shape[d] > 0) {
      copies.push_back(
          {{beyond, zero.data(), region.dtype, Dims(saved.size(), 0)}, region.Part(beyond)});
    }
    if (inside == 0) return std::nullopt;
    rest.shape[d] = inside;
  }
  return region.Part(rest);
}

absl::Status LoadPlan::AddValue(const LeafRef& stored, State& into) {
  return stored.RequestBytes(values.emplace_back(Value{stored, &into}).bytes, requests);
}

absl::Status LoadPlan::DecodeValues(const Vet& vet) {
  for (; !values.empty(); values.pop_front()) {
    Value& value = values.front();
    SK_ASSIGN_OR_RETURN(*value.into, value.stored.Decode(value.bytes));
    if (!vet) continue;
    if (const absl::Status refusal = ForEachPickle(*value.into, vet); !refusal.ok()) {
      const LeafRef& stored = value.stored;
      // The path of a leaf of a per-rank subtree starts at that subtree.
      const Path* base = stored.part > 0 ? &stored.catalog->entries[stored.entry].path : nullptr;
      return Within(Quoted(Under(base, stored.leaf->path)), refusal);
    }
  }
  return absl::OkStatus();
}

absl::Status LoadPlan::Apply(const KeyRules& rules, MatchReport& late) {
  for (auto& [own, all] : collections) own->all() = std::move(all);
  for (Change& change : changes) {
    State* node = change.node;
    for (const Key& key : change.path) node = &(*node)[key];
    *node = std::move(change.state);
  }
  std::vector<Turn> turns;
  for (FlatState& flat : states) {
    for (FlatState::Object& opened : flat.objects) {
      turns.push_back({Under(flat.inside, opened.path), &opened, static_cast<int>(turns.size())});
    }
  }
  std::sort(turns.begin(), turns.end());
  // After a failure the later objects are still restored, because other ranks may be waiting in
  // those objects' collectives.
  absl::Status failure;
  for (const Turn& turn : turns) {
    const Path& path = turn.path;
    Verdict verdict;
    const absl::Status status = AsUserError(Guarded([&] {
      SK_RETURN_IF_ERROR(turn.opened->object->Restore(std::move(turn.opened->state)));
      verdict = turn.opened->object->Judge();
      return absl::OkStatus();
    }));
    for (const std::string& name : verdict.missing) {
      late.report.missing.push_back(Dotted(Under(&path, {name})));
    }
    for (const std::string& name : verdict.unexpected) {
      late.intruders.push_back(late.report.unexpected.emplace_back(Dotted(Under(&path, {name}))));
    }
    if (status.ok()) continue;
    if (!rules.Forgives(nullptr, path)) {
      failure.Update(path.empty() ? status : Within(Quoted(path), status));
      continue;
    }
    late.report.warnings.push_back(
        absl::StrCat(Quoted(path), " is not loaded: ", status.message()));
  }
  return failure;
}

}  // namespace shardkeep
