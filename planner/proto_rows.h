// Reads and writes a repeated field of a protobuf message one row at a time. A catalog
// may have a hundred thousand entries, which as parsed messages would take ten times
// their bytes. catalog_codec.cc uses these classes.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "shardkeep/base/status.h"
#include "shardkeep/planner/proto_convert.h"

namespace shardkeep {

// A serialized message, with the rows of one field set apart.
struct Rows {
  // Splits `bytes`, which must outlive the result, at the field with the number `field`. Returns
  // DataLoss, naming `what`, if they are no message.
  static absl::StatusOr<Rows> Of(std::string_view bytes, int field, const char* what);

  std::vector<std::string_view> rows;
  // The message without those rows.
  std::string rest;
};

// Appends `row` to the serialized message `bytes`, as an element of the field `field`.
void AppendRow(int field, const google::protobuf::MessageLite& row, std::string& bytes);

// Gives one empty Row after another, in memory that is reused.
template <typename Row>
class RowArena {
 public:
  // The result is valid until the next call.
  Row& Next() {
    if (++made_ % kRowsAtOnce == 0) arena_.Reset();
    return NewMessage<Row>(arena_);
  }

 private:
  static constexpr size_t kRowsAtOnce = 64;

  std::vector<char> block_ = std::vector<char>(kRowsAtOnce << 10);
  google::protobuf::Arena arena_{block_.data(), block_.size()};
  size_t made_ = 0;
};

template <typename Row>
class RowParser {
 public:
  // The result is valid until the next call.
  absl::StatusOr<const Row*> Parse(std::string_view bytes, const char* what) {
    Row& row = arena_.Next();
    SK_RETURN_IF_ERROR(shardkeep::Parse(bytes, what, row));
    return &row;
  }

 private:
  RowArena<Row> arena_;
};

template <typename Row>
class RowWriter {
 public:
  // The rows are appended to `bytes`, as elements of the field `field`.
  RowWriter(int field, std::string& bytes) : field_(field), bytes_(bytes) {}

  // Appends the row that `fill` makes of an empty one.
  template <typename Fill>
  void Add(const Fill& fill) {
    Row& row = arena_.Next();
    fill(row);
    AppendRow(field_, row, bytes_);
  }

 private:
  int field_;
  std::string& bytes_;
  RowArena<Row> arena_;
};

}  // namespace shardkeep
