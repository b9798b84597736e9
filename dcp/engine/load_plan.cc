#include "shardkeep/dcp/engine/load_plan.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "shardkeep/planner/status.h"

namespace shardkeep {

namespace {

// The first part of a plain value that only names what was saved, or null.
const State* FindOpaque(const State& value) {
  const auto* typed = value.As<Typed>();
  if (typed != nullptr && typed->type == "opaque") return &value;
  const State* found = nullptr;
  const auto look = [&](const State& part) { found = found != nullptr ? found : FindOpaque(part); };
  if (typed != nullptr) std::ranges::for_each(typed->parts, look);
  if (const auto* items = value.items()) std::ranges::for_each(*items, look);
  if (const Map* map = value.As<Map>()) std::ranges::for_each(*map, look, &Map::Item::value);
  return found;
}

}  // namespace

std::optional<Region> LoadPlan::Fit(Region region, const Dims& saved, Padding padding) {
  // The dimensions that only one of them has are trailing ones.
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

absl::Status LoadPlan::AddValue(const Stored& stored, State& into) {
  return stored.RequestBytes(values.emplace_back(Value{stored, &into}).bytes, requests);
}

absl::Status LoadPlan::DecodeValues() {
  for (Value& value : values) {
    const std::string encoded = std::move(value.bytes);
    SK_ASSIGN_OR_RETURN(*value.into, value.stored.Decode(encoded));
  }
  return absl::OkStatus();
}

absl::Status LoadPlan::RefuseOpaque() const {
  for (const Value& value : values) {
    const State* opaque = FindOpaque(*value.into);
    if (opaque == nullptr) continue;
    return absl::UnimplementedError(absl::StrCat(
        Quoted(value.stored.leaf->path), " has ", ToString(*opaque),
        ", which cannot be loaded without running its code. Leave it out with `drop`"));
  }
  return absl::OkStatus();
}

absl::Status LoadPlan::Apply(const KeyRules& rules, std::vector<std::string>& warnings) {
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
      if (status.ok()) continue;
      if (!rules.Forgives(nullptr, path))
        return path.empty() ? status : Within(Quoted(path), status);
      warnings.push_back(absl::StrCat(Quoted(path), " is not loaded: ", status.message()));
    }
  }
  return absl::OkStatus();
}

}  // namespace shardkeep
