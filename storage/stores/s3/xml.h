// Parses the XML of S3's answers, as far as the store needs it. Client calls ParseXml, and
// requests.cc reads the fields.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep::s3 {

// The root element of an answer, or one item of a listing.
struct Xml {
  std::string name;
  // The text of each child element that holds only text, by the child's name.
  std::map<std::string, std::string> fields;
  // The items of a listing: its Contents, CommonPrefixes and Upload elements.
  std::vector<Xml> items;

  // Returns the text of the child `field`, or an empty string if there is no such child.
  std::string operator[](const std::string& field) const {
    const auto found = fields.find(field);
    return found == fields.end() ? "" : found->second;
  }
};

// Returns the document's root element, or Unavailable if the document is invalid or cut short.
absl::StatusOr<Xml> ParseXml(std::string_view document);

}  // namespace shardkeep::s3
