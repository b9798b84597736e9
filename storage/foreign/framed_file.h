// An OutputFile in another tool's format, built from front to back: the format's own bytes, with
// room for records between them. The export writers in torch/ and hugging_face/ build these, and
// the engine's FileWriter fills in the records.
#pragma once

#include <atomic>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/storage/output_file.h"

namespace shardkeep {

class FramedFile final : public OutputFile {
 public:
  // The file begins with `contents`. For a file without records, those are all of it.
  explicit FramedFile(std::string name, std::string contents = "");

  // Appends bytes of the format's own.
  void Append(std::string_view bytes);
  // Appends room for a record, sets the record's offset, and returns its number in this file.
  int AppendRecord(Record record);
  // Appends four bytes that will hold the CRC-32 of an earlier record, given by its number.
  void AppendCrcOf(int record);

  std::string name() const override { return name_; }
  int64_t size() const override { return size_; }
  std::span<const Record> records() const override { return records_; }
  void Digest(Range bytes, const std::byte* data) override;
  bool frames_in_order() const override { return !crcs_.empty(); }
  void Frame(Range bytes, std::byte* data) const override;

 private:
  // A range of the file that is no record. It holds the CRC of record number `record`, or, if that
  // is -1, the bytes of `text_` from `start` on.
  struct Literal {
    Range bytes;
    int64_t start = 0;
    int record = -1;
  };

  std::string name_;
  int64_t size_ = 0;
  std::string text_;
  std::vector<Literal> literals_;
  std::vector<Record> records_;
  // The CRC-32 of each record, by number, up to the last record that AppendCrcOf was called for.
  std::deque<std::atomic<uint32_t>> crcs_;
};

}  // namespace shardkeep
