// A file of another tool's format, built from front to back: the format's own bytes, with room for
// records between them.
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
  explicit FramedFile(std::string name, std::string contents = "");

  void Append(std::string_view bytes);
  // Sets its offset, and returns its number.
  int AppendRecord(Record record);
  // The four bytes of an earlier record's CRC-32.
  void AppendCrcOf(int record);

  std::string name() const override { return name_; }
  int64_t size() const override { return size_; }
  std::span<const Record> records() const override { return records_; }
  void Digest(Range bytes, const std::byte* data) override;
  bool frames_in_order() const override { return !crcs_.empty(); }
  void Frame(Range bytes, std::byte* data) const override;

 private:
  // Bytes of the file: the CRC of a record if that is not -1, and else `text_` from `start`.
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
  // By record, as far as any are wanted.
  std::deque<std::atomic<uint32_t>> crcs_;
};

}  // namespace shardkeep
