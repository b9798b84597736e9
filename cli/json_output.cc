#include "shardkeep/cli/json_output.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "shardkeep/cli/run_commands.h"

namespace shardkeep::cli {
namespace {

using Json = nlohmann::ordered_json;

// Returns the JSON as text. Everything outside ASCII is escaped, and bytes that are not UTF-8 are
// replaced.
std::string Text(const Json& json) {
  return json.dump(2, ' ', true, Json::error_handler_t::replace) + "\n";
}

Json Numbers(const Dims& dims) { return std::vector(dims.begin(), dims.end()); }

// Converts a plain value to JSON. A value that JSON has no type for becomes the text that the tree
// listing shows.
Json ValueOf(const State& value) {
  if (value.As<None>() != nullptr) return nullptr;
  if (const auto* flag = value.As<bool>()) return *flag;
  if (const auto* integer = value.As<int64_t>()) return *integer;
  if (const auto* real = value.As<double>(); real != nullptr && std::isfinite(*real)) return *real;
  if (const auto* text = value.As<std::string>()) return *text;
  if (const auto* items = value.items()) {
    Json list = Json::array();
    for (const State& item : *items) list.push_back(ValueOf(item));
    return list;
  }
  if (const auto* map = value.As<Map>()) {
    Json object = Json::object();
    for (const auto& [key, item] : *map) object[key.Text()] = ValueOf(item);
    return object;
  }
  return ToString(value);
}

Json EntryOf(const CheckpointReader& checkpoint, int e) {
  const Entry& entry = checkpoint.catalog().entries[e];
  Json out = {{"key", Dotted(entry.path)}, {"path", Json::array()}};
  for (const Key& key : entry.path) {
    out["path"].push_back(key.kind() == Key::Kind::kName ? Json(key.name()) : Json(key.number()));
  }
  out["kind"] = entry.kind == EntryKind::kTensor  ? "tensor"
                : entry.kind == EntryKind::kValue ? "value"
                                                  : "per_rank";
  if (entry.kind == EntryKind::kTensor) {
    out["dtype"] = ToString(entry.dtype);
    out["shape"] = Numbers(entry.shape);
    out["bytes"] = entry.bytes();
  }
  out["layout"] = Placing(checkpoint, e);
  out["copies"] = entry.copies->layouts.size();
  if (entry.tied_to >= 0) out["tied_to"] = Dotted(checkpoint.catalog().entries[entry.tied_to].path);
  if (entry.kind == EntryKind::kPerRank) out["keys"] = entry.copies->keys;
  return out;
}

Json StatsAsJson(const Stats& stats) {
  const auto number = [&](double value) { return stats.finite > 0 ? ValueOf(value) : Json(); };
  return {
      {"min", number(stats.min)},      {"max", number(stats.max)}, {"mean", number(stats.mean())},
      {"norm", ValueOf(stats.norm())}, {"nan", stats.nans},        {"inf", stats.infs}};
}

Json StatsAsJson(std::span<const TensorStats> tensors) {
  Json list = Json::array();
  for (const auto& [key, stats] : tensors)
    list.push_back({{"key", key}, {"stats", StatsAsJson(stats)}});
  return list;
}

Json KeyOf(const Listing& listing, const ListedKey& key) {
  const EntryTotals totals = listing.inspection.TotalsOf(key.entries);
  const int e = key.entries[0];
  Json out = key.is_group ? Json{{"key", key.key},
                                 {"kind", "group"},
                                 {"tensors", totals.tensors},
                                 {"values", totals.values},
                                 {"bytes", totals.bytes}}
                          : EntryOf(listing.checkpoint, e);
  if (totals.bytes > 0) out["bytes"] = totals.bytes;
  if (totals.stats) out["stats"] = StatsAsJson(*totals.stats);
  if (key.is_group) return out;
  if (const std::optional<State>& value = listing.values[e]) out["value"] = ValueOf(*value);
  if (const auto parts = listing.inspection.PartsOf(e); !parts.empty())
    out["parts"] = StatsAsJson(parts);
  return out;
}

Json FieldsOf(const VerifyReport& report) {
  return {{"ok", report.damage.empty() && report.non_finite.empty()},
          {"files", report.files},
          {"bytes", report.bytes},
          {"has_checksums", report.has_checksums},
          {"damage", report.damage},
          {"non_finite", StatsAsJson(report.non_finite)}};
}

Json ListOf(const std::vector<Difference>& differences) {
  Json list = Json::array();
  for (const auto& [key, detail, distance, tied] : differences) {
    Json& out = list.emplace_back(Json{{"key", key}, {"detail", detail}});
    if (distance) {
      out["largest"] = ValueOf(distance->largest);
      out["relative"] = ValueOf(distance->relative);
    }
    if (!tied.empty()) out["tied"] = tied;
  }
  return list;
}

}  // namespace

std::string AsJson(const VerifyReport& report) {
  Json out = FieldsOf(report);
  for (const VerifyReport& one : report.checkpoints) {
    out["checkpoints"].emplace_back(Json{{"name", one.name}}).update(FieldsOf(one));
  }
  return Text(out);
}

std::string AsJson(const DiffReport& report) {
  return Text({{"compared", report.compared},
               {"differences", ListOf(report.differences)},
               {"ties", ListOf(report.ties)}});
}

std::string AsJson(const CopyReport& report) {
  return Text({{"checkpoints", report.checkpoints},
               {"bytes_copied", report.bytes_copied},
               {"bytes_shared", report.bytes_shared},
               {"bytes_present", report.bytes_present},
               {"damage", report.damage},
               {"warnings", report.warnings}});
}

std::string AsJson(const Listing& listing) {
  const CheckpointReader::Summary& summary = listing.checkpoint.summary();
  Json files = Json::array();
  for (const CheckpointReader::File& file : summary.stored_files()) {
    files.push_back({{"name", file.name}, {"bytes", file.size}});
  }
  Json entries = Json::array();
  for (const ListedKey& key : listing.inspection.listed) entries.push_back(KeyOf(listing, key));
  return Text({{"format", summary.format},
               {"world_size", summary.catalog.world_size},
               {"files", std::move(files)},
               {"entries", std::move(entries)}});
}

std::string PiecesAsJson(const CheckpointReader& checkpoint, int e) {
  const Entry& entry = checkpoint.catalog().entries[e];
  Json pieces = Json::array();
  for (int copy = 0; copy < std::ssize(entry.copies->layouts); ++copy) {
    for (const auto& [rank, box] : PiecesToRead(entry, copy, Box::Whole(entry.shape))) {
      pieces.push_back({{"copy", copy},
                        {"rank", rank},
                        {"offset", Numbers(box.offset)},
                        {"shape", Numbers(box.shape)}});
    }
  }
  Json out = EntryOf(checkpoint, e);
  out["pieces"] = std::move(pieces);
  return Text(out);
}

std::string AsJson(const std::vector<CheckpointInfo>& checkpoints) {
  Json list = Json::array();
  for (const CheckpointInfo& info : checkpoints) {
    Json out = {{"name", info.name},
                {"step", info.label.step},
                {"condition", ToString(info.condition)},
                {"pinned", info.pinned}};
    if (info.local) out["local"] = true;
    if (info.condition == Condition::kDamaged) out["damage"] = info.damage;
    if (info.format != "native" && !info.format.empty()) out["format"] = info.format;
    if (IsRead(info)) {
      out.update({{"sequence", info.sequence},
                  {"parent", info.parent.empty() ? Json() : Json(info.parent)},
                  {"time", info.time},
                  {"bytes", info.bytes},
                  {"bytes_written", info.bytes - info.bytes_reused},
                  {"bytes_reused", info.bytes_reused},
                  {"epoch", info.label.epoch ? Json(*info.label.epoch) : Json()},
                  {"tag", info.label.tag},
                  {"metrics", Json::object()}});
    }
    for (const auto& [name, value] : info.label.metrics) out["metrics"][name] = ValueOf(value);
    list.push_back(std::move(out));
  }
  return Text(list);
}

}  // namespace shardkeep::cli
