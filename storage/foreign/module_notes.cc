#include "shardkeep/storage/foreign/module_notes.h"

#include "absl/strings/escaping.h"
#include "shardkeep/proto/value.pb.h"
#include "shardkeep/storage/foreign/json.h"

namespace shardkeep {

const std::string& FirstVersion() {
  static const std::string& serialized = *new std::string([] {
    proto::Value facts;
    facts.mutable_map()->add_items()->set_text("version");
    facts.mutable_map()->add_items()->set_integer(1);
    return facts.SerializeAsString();
  }());
  return serialized;
}

std::vector<std::string_view> ModulesAbove(std::string_view key) {
  std::vector<std::string_view> modules = {""};
  for (size_t i = 0; i < key.size() && modules.size() <= kMaxDepth; ++i) {
    if (key[i] == '.') modules.push_back(key.substr(0, i));
  }
  return modules;
}

std::string ModuleNotesAsText(const std::vector<Note>& notes) {
  nlohmann::json by_name = nlohmann::json::object();
  for (const Note& note : notes) {
    const std::string name = Dotted(note.path);
    if (note.topic == kModuleTopic && IsUtf8(name)) by_name[name] = absl::Base64Escape(note.value);
  }
  return by_name.empty() ? "" : by_name.dump();
}

std::vector<Note> ModuleNotesIn(std::string_view text, const Path& base) {
  std::vector<Note> notes;
  if (text.empty() || std::ssize(text) > kLargestJson) return notes;
  const absl::StatusOr<nlohmann::json> by_name = ParseJsonObject(text, "its versions");
  if (!by_name.ok()) return notes;
  for (const auto& [name, encoded] : by_name->items()) {
    Note note{base, std::string(kModuleTopic)};
    if (!name.empty()) note.path.emplace_back(name);
    proto::Value facts;
    if (encoded.is_string() && absl::Base64Unescape(encoded.get<std::string>(), &note.value) &&
        facts.ParseFromString(note.value) && facts.has_map()) {
      notes.push_back(std::move(note));
    }
  }
  return notes;
}

}  // namespace shardkeep
