#include "shardkeep/planner/proto_rows.h"

#include <google/protobuf/io/coded_stream.h>

#include <climits>
#include <tuple>

#include "absl/strings/str_cat.h"

namespace shardkeep {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

// The wire types, which are the low three bits of a field's tag.
enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

uint32_t DelimitedTag(int field) { return static_cast<uint32_t>(field) << 3 | kDelimited; }

// Reads up to the contents of a field with `tag`, and returns their size, or -1 if the bytes are no
// field. A varint is read whole.
int SizeOfContents(uint32_t tag, CodedInputStream& in) {
  uint64_t number = 0;
  switch (tag & 7) {
    case kVarint:
      return in.ReadVarint64(&number) ? 0 : -1;
    case kFixed64:
      return 8;
    case kFixed32:
      return 4;
    case kDelimited:
      return in.ReadVarint64(&number) && number <= INT_MAX ? static_cast<int>(number) : -1;
    default:
      return -1;
  }
}

}  // namespace

absl::StatusOr<Rows> Rows::Of(std::string_view bytes, int field, const char* what) {
  const auto refuse = [&] { return absl::DataLossError(absl::StrCat(what, " cannot be parsed")); };
  if (bytes.size() > INT_MAX) return refuse();
  CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()),
                      static_cast<int>(bytes.size()));
  Rows split;
  for (int start = 0; start < std::ssize(bytes); start = in.CurrentPosition()) {
    const uint32_t tag = in.ReadTag();
    const int size = tag == 0 ? -1 : SizeOfContents(tag, in);
    if (size < 0 || !in.Skip(size)) return refuse();
    if (tag == DelimitedTag(field)) {
      split.rows.push_back(bytes.substr(in.CurrentPosition() - size, size));
    } else {
      split.rest += bytes.substr(start, in.CurrentPosition() - start);
    }
  }
  return split;
}

void AppendRow(int field, const google::protobuf::MessageLite& row, std::string& bytes) {
  const uint32_t tag = DelimitedTag(field);
  const size_t size = row.ByteSizeLong();
  const size_t start = bytes.size();
  bytes.resize(start + CodedOutputStream::VarintSize32(tag) +
               CodedOutputStream::VarintSize64(size) + size);
  auto* out = reinterpret_cast<uint8_t*>(bytes.data() + start);
  out = CodedOutputStream::WriteVarint32ToArray(tag, out);
  out = CodedOutputStream::WriteVarint64ToArray(size, out);
  std::ignore = row.SerializeWithCachedSizesToArray(out);
}

}  // namespace shardkeep
