#include "shardkeep/storage/foreign/framed_file.h"

#include <algorithm>
#include <cstring>

#include "shardkeep/base/checksum.h"

namespace shardkeep {

FramedFile::FramedFile(std::string name, std::string contents)
    : name_(std::move(name)), size_(std::ssize(contents)), text_(std::move(contents)) {
  literals_.push_back({{0, size_}});
}

void FramedFile::Append(std::string_view bytes) {
  if (literals_.back().record >= 0 || literals_.back().bytes.stop != size_) {
    literals_.push_back({{size_, size_}, std::ssize(text_)});
  }
  text_ += bytes;
  literals_.back().bytes.stop = size_ += std::ssize(bytes);
}

int FramedFile::AppendRecord(Record record) {
  record.offset = size_;
  size_ += record.size;
  records_.push_back(std::move(record));
  return static_cast<int>(records_.size()) - 1;
}

void FramedFile::AppendCrcOf(int record) {
  while (std::ssize(crcs_) <= record) crcs_.emplace_back(0);
  literals_.push_back({.bytes = {size_, size_ + 4}, .record = record});
  size_ += 4;
}

// A CRC is linear: a record's CRC is the XOR of the CRCs of its parts, each extended to the
// record's end. So the parts may be digested in any order.
void FramedFile::Digest(Range bytes, const std::byte* data) {
  for (const Record& record : RecordsIn(bytes)) {
    const size_t number = &record - records_.data();
    if (number >= crcs_.size()) return;
    const int64_t end = record.offset + record.size;
    const int64_t start = std::max(record.offset, bytes.start);
    const int64_t stop = std::min(end, bytes.stop);
    const uint32_t part = Crc32(0, std::span(data + (start - bytes.start), stop - start));
    crcs_[number] ^= JoinCrcs(part, 0, end - stop);
  }
}

void FramedFile::Frame(Range bytes, std::byte* data) const {
  auto literal = std::ranges::partition_point(
      literals_, [&](const Literal& some) { return some.bytes.stop <= bytes.start; });
  for (; literal != literals_.end() && literal->bytes.start < bytes.stop; ++literal) {
    const uint32_t crc = literal->record < 0 ? 0 : crcs_[literal->record].load();
    const char* from =
        literal->record < 0 ? text_.data() + literal->start : reinterpret_cast<const char*>(&crc);
    const int64_t start = std::max(literal->bytes.start, bytes.start);
    std::memcpy(data + (start - bytes.start), from + (start - literal->bytes.start),
                std::min(literal->bytes.stop, bytes.stop) - start);
  }
}

}  // namespace shardkeep
