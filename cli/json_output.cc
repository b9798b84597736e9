// Makes the JSON that `inspect --json` and `ls --json` print, for RunInspect and RunLs. The
// functions are declared in cli/listing.h and cli/run_commands.h.
#include <cmath>
#include <nlohmann/json.hpp>

#include "shardkeep/cli/listing.h"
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

}  // namespace

std::string ListingAsJson(const Listing& listing) {
  const CheckpointReader::Summary& summary = listing.checkpoint.summary();
  Json files = Json::array();
  for (const CheckpointReader::File& file : summary.stored_files()) {
    files.push_back({{"name", file.name}, {"bytes", file.size}});
  }
  Json entries = Json::array();
  for (int e = 0; e < std::ssize(summary.catalog.entries); ++e) {
    Json& entry = entries.emplace_back(EntryOf(listing.checkpoint, e));
    if (const std::optional<State>& value = listing.values[e]) entry["value"] = ValueOf(*value);
  }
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

std::string RunAsJson(const std::vector<CheckpointInfo>& checkpoints) {
  Json list = Json::array();
  for (const CheckpointInfo& info : checkpoints) {
    Json out = {{"name", info.name},
                {"step", info.label.step},
                {"condition", ToString(info.condition)},
                {"pinned", info.pinned}};
    if (info.condition == Condition::kDamaged) out["damage"] = info.damage;
    if (info.format != "native" && !info.format.empty()) out["format"] = info.format;
    if (IsRead(info)) {
      out.update({{"sequence", info.sequence},
                  {"parent", info.parent.empty() ? Json() : Json(info.parent)},
                  {"time", info.time},
                  {"bytes", info.bytes},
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
