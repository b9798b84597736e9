#include "shardkeep/storage/stores/s3/xml.h"

#include <expat.h>

#include <climits>
#include <utility>

#include "absl/strings/ascii.h"
#include "shardkeep/storage/stores/s3/aws.h"

namespace shardkeep::s3 {
namespace {

struct Builder {
  static Builder& Of(void* data) { return *static_cast<Builder*>(data); }

  static void OnStart(void* data, const char* tag, const char** /*attributes*/) {
    Builder& builder = Of(data);
    const std::string name = tag;
    builder.text.clear();
    if (++builder.depth == 1) builder.root.name = name;
    if (builder.depth != 2) return;
    builder.in_item = name == "Contents" || name == "CommonPrefixes" || name == "Upload";
    if (builder.in_item) builder.root.items.push_back({name});
  }

  static void OnText(void* data, const char* text, int size) { Of(data).text.append(text, size); }

  static void OnEnd(void* data, const char* tag) {
    Builder& builder = Of(data);
    if (builder.depth-- != (builder.in_item ? 3 : 2)) return;
    Xml& parent = builder.in_item ? builder.root.items.back() : builder.root;
    parent.fields[tag] = std::exchange(builder.text, "");
  }

  Xml root;
  int depth = 0;
  bool in_item = false;
  std::string text;
};

}  // namespace

absl::StatusOr<Xml> ParseXml(std::string_view document) {
  // S3 keeps a slow answer alive by sending spaces, which may come before the XML declaration.
  std::string text(document);
  absl::StripAsciiWhitespace(&text);
  const Owned<XML_ParserStruct, XML_ParserFree> parser(XML_ParserCreate(nullptr));
  if (parser == nullptr) return absl::ResourceExhaustedError("out of memory for an answer");
  Builder builder;
  XML_SetUserData(parser.get(), &builder);
  XML_SetElementHandler(parser.get(), Builder::OnStart, Builder::OnEnd);
  XML_SetCharacterDataHandler(parser.get(), Builder::OnText);
  if (text.size() > INT_MAX ||
      XML_Parse(parser.get(), text.data(), static_cast<int>(text.size()), 1) != XML_STATUS_OK) {
    return absl::UnavailableError("the answer is not valid XML");
  }
  return std::move(builder.root);
}

}  // namespace shardkeep::s3
