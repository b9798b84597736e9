// The XML of S3's answers.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace shardkeep::s3 {

struct Xml {
  std::string name;
  // The text of each simple child.
  std::map<std::string, std::string> fields;
  // The items of a listing.
  std::vector<Xml> items;

  // Empty if there is none.
  std::string operator[](const std::string& field) const {
    const auto found = fields.find(field);
    return found == fields.end() ? "" : found->second;
  }
};

// Unavailable if it is invalid or cut short.
absl::StatusOr<Xml> ParseXml(std::string_view document);

}  // namespace shardkeep::s3
