#include "shardkeep/storage/s3/xml.h"

#include <aws/common/xml_parser.h>

#include "absl/strings/ascii.h"
#include "shardkeep/storage/s3/aws.h"

namespace shardkeep::s3 {
namespace {

int AddChild(aws_xml_node* node, void* parent);

int Fill(aws_xml_node* node, void* element) {
  static_cast<Xml*>(element)->name = View(aws_xml_node_get_name(node));
  return aws_xml_node_traverse(node, AddChild, element);
}

int AddChild(aws_xml_node* node, void* parent) {
  Xml& element = *static_cast<Xml*>(parent);
  const std::string name(View(aws_xml_node_get_name(node)));
  if (name == "Contents" || name == "CommonPrefixes" || name == "Upload") {
    return Fill(node, &element.items.emplace_back());
  }
  aws_byte_cursor escaped{};
  if (aws_xml_node_as_body(node, &escaped) != AWS_OP_SUCCESS) return AWS_OP_ERR;
  std::string& text = element.fields[name];
  text.resize(escaped.len);
  if (text.empty()) return AWS_OP_SUCCESS;
  aws_byte_buf buffer = aws_byte_buf_from_empty_array(text.data(), text.size());
  const int result = aws_byte_buf_append_unescaped_xml(Allocator(), escaped, &buffer);
  text.resize(buffer.len);
  return result;
}

}  // namespace

absl::StatusOr<Xml> ParseXml(std::string_view document) {
  std::string text(document);
  absl::StripAsciiWhitespace(&text);
  Xml root;
  const aws_xml_parser_options options{
      .doc = Cursor(text), .on_root_encountered = Fill, .user_data = &root};
  if (text.empty() || aws_xml_parse(Allocator(), &options) != AWS_OP_SUCCESS ||
      !text.ends_with("</" + root.name + ">")) {
    return absl::UnavailableError("the answer is not valid XML");
  }
  return root;
}

}  // namespace shardkeep::s3
