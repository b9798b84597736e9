#include "shardkeep/storage/native/footer.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/planner/proto_convert.h"
#include "shardkeep/proto/footer.pb.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

constexpr std::string_view kMagic = "SHRDKEEP";
constexpr int64_t kTrailerSize = 16;
constexpr size_t kRecordsPerPage = 1024;
constexpr size_t kChecksumsPerPage = 4096;
constexpr int64_t kTailSize = 64 << 10;

auto SortKey(const Record& record) {
  return std::tie(record.entry, record.part, record.box.offset);
}

// Returns the end of the run of records that have the same entry as the one at `position`.
size_t EndOfEntry(std::span<const Record> records, size_t position) {
  const int entry = records[position].entry;
  while (position < records.size() && records[position].entry == entry) ++position;
  return position;
}

// Gives the records aligned offsets from `end` on, and returns where the last one ends.
int64_t Place(std::span<Record> records, int64_t end) {
  for (Record& record : records) {
    record.offset = RoundUp(end, kPieceAlignment);
    end = record.offset + record.size;
  }
  return end;
}

proto::RecordPage ToPage(std::span<const Record> records, bool with_hashes) {
  proto::RecordPage page;
  for (const Record& record : records) {
    page.add_entries(record.entry);
    page.add_parts(record.part);
    page.add_offsets(record.offset);
    page.add_sizes(record.size);
    page.add_ndims(static_cast<int>(record.box.shape.size()));
    AppendBox(record.box, *page.mutable_box_offsets(), *page.mutable_box_extents());
    if (!with_hashes) continue;
    page.add_hashes(record.hash.low);
    page.add_hashes(record.hash.high);
  }
  return page;
}

absl::Status Invalid(const char* what) {
  return absl::DataLossError(absl::StrCat("its footer has ", what));
}

// Returns the last page that starts at or before the entry or block `position`, or null.
template <typename Pages>
auto* PageAt(Pages& pages, int64_t position) {
  const auto after = std::ranges::upper_bound(pages, position, {},
                                              [](const auto& page) { return page.covers.start; });
  return after == pages.begin() ? nullptr : &after[-1];
}

class ShardOutput final : public OutputFile {
 public:
  ShardOutput(uint64_t save_id, FilePlan& plan)
      : save_id_(save_id), plan_(plan), checksums_(CeilDiv(plan.file.data_size, kBlockSize)) {}

  std::string name() const override { return ShardName(save_id_, plan_.file); }
  int64_t size() const override { return plan_.file.data_size; }
  std::span<const Record> records() const override { return plan_.records; }

  void Digest(Range bytes, const std::byte* data) override {
    for (int64_t block = bytes.start; block < bytes.stop; block += kBlockSize) {
      checksums_[block / kBlockSize] = Checksum(
          std::span(data + (block - bytes.start), std::min(kBlockSize, bytes.stop - block)));
    }
  }

  std::string Trailer() override { return EncodeFooter(save_id_, checksums_, plan_); }

 private:
  uint64_t save_id_;
  FilePlan& plan_;
  std::vector<uint64_t> checksums_;
};

}  // namespace

std::vector<FilePlan> PlanFiles(int rank, std::span<Record> records, int64_t max_size) {
  std::vector<FilePlan> plans;
  size_t first = 0;
  for (size_t next = 0; next < records.size();) {
    const std::span<Record> entry = records.subspan(next, EndOfEntry(records, next) - next);
    int64_t end = Place(entry, plans.empty() ? 0 : plans.back().file.data_size);
    if (plans.empty() || end > max_size) {
      plans.push_back({.file = {.rank = rank, .first_entry = plans.empty() ? 0 : entry[0].entry}});
      first = next;
      end = Place(entry, 0);
    }
    next += entry.size();
    plans.back().file.data_size = end;
    plans.back().records = records.subspan(first, next - first);
    plans.back().file.entries = {records[first].entry, entry[0].entry + 1};
  }
  return plans;
}

std::string EncodeFooter(uint64_t save_id, std::span<const uint64_t> checksums, FilePlan& plan) {
  proto::Footer root;
  root.set_save_id(save_id);
  root.set_rank(plan.file.rank);
  root.set_block_size(kBlockSize);
  root.set_catalog_checksum(plan.catalog_checksum.value_or(0));
  plan.file.origin = plan.catalog_checksum ? save_id : 0;
  std::string bytes;
  const auto append = [&](const std::string& page, int64_t first, proto::PageLocation& location) {
    location.set_offset(plan.file.data_size + std::ssize(bytes));
    location.set_size(std::ssize(page));
    location.set_checksum(Checksum(page));
    location.set_first(first);
    bytes += page;
  };
  for (std::span<const Record> rest = plan.records; !rest.empty();) {
    const size_t count = EndOfEntry(rest, std::min(rest.size(), kRecordsPerPage) - 1);
    append(ToPage(rest.first(count), plan.catalog_checksum.has_value()).SerializeAsString(),
           rest[0].entry, *root.add_record_pages());
    rest = rest.subspan(count);
  }
  for (size_t first = 0; first < checksums.size(); first += kChecksumsPerPage) {
    const auto some =
        checksums.subspan(first, std::min(checksums.size() - first, kChecksumsPerPage));
    proto::ChecksumPage page;
    page.mutable_checksums()->Add(some.begin(), some.end());
    append(page.SerializeAsString(), static_cast<int64_t>(first), *root.add_checksum_pages());
  }
  std::string ending = root.SerializeAsString();
  AppendFixed64(ending.size(), ending);
  ending += kMagic;
  bytes += ending;
  plan.file.footer_checksum = Checksum(ending);
  plan.file.size = plan.file.data_size + std::ssize(bytes);
  return bytes;
}

std::unique_ptr<OutputFile> ShardOf(uint64_t save_id, FilePlan& plan) {
  return std::make_unique<ShardOutput>(save_id, plan);
}

absl::StatusOr<std::unique_ptr<FooterReader>> FooterReader::Open(ReadFile& file, uint64_t save_id,
                                                                 const ShardFile& expected) {
  std::unique_ptr<FooterReader> reader(new FooterReader(expected));
  SK_RETURN_IF_ERROR(reader->ReadRoot(file, save_id));
  return reader;
}

absl::Status FooterReader::ReadRoot(ReadFile& file, uint64_t save_id) {
  const int64_t footer_size = file_.size - file_.data_size;
  if (footer_size < kTrailerSize) return Invalid("no trailer");
  const int64_t tail_size = std::min(footer_size, kTailSize);
  SK_ASSIGN_OR_RETURN(tail_, ReadString(file, file_.size - tail_size, tail_size));
  const uint64_t root_size = Fixed64(std::string_view(tail_).substr(tail_size - kTrailerSize));
  if (!tail_.ends_with(kMagic) || std::cmp_greater(root_size, footer_size - kTrailerSize)) {
    return Invalid("a wrong trailer");
  }
  const int64_t root_start = file_.size - kTrailerSize - static_cast<int64_t>(root_size);
  SK_ASSIGN_OR_RETURN(const std::string ending, ReadBytes(file, {root_start, file_.size}));
  proto::Footer root;
  const bool parsed = Parse(std::string_view(ending).substr(0, root_size), "a footer", root).ok();
  if (!parsed || root.save_id() != (file_.origin != 0 ? file_.origin : save_id) ||
      root.rank() != file_.rank || Checksum(ending) != file_.footer_checksum) {
    return absl::DataLossError(
        "its footer is not the one that the index records: the file was changed, or comes from "
        "another save");
  }

  catalog_checksum_ = root.catalog_checksum();
  block_size_ = root.block_size();
  if (block_size_ < kIoAlignment || block_size_ > kLargestBlock ||
      !std::has_single_bit(static_cast<uint64_t>(block_size_))) {
    return Invalid("an invalid block size");
  }
  int64_t position = file_.data_size;
  const auto take = [&](const auto& locations, int64_t limit, auto& pages) {
    for (const proto::PageLocation& at : locations) {
      const int64_t lowest = pages.empty() ? 0 : pages.back().covers.start + 1;
      if (at.offset() != position || at.size() <= 0 || at.size() > root_start - position ||
          at.first() < lowest || at.first() >= limit) {
        return false;
      }
      if (!pages.empty()) pages.back().covers.stop = at.first();
      pages.push_back({{position, position + at.size()}, at.checksum(), {at.first(), limit}, {}});
      position += at.size();
    }
    return true;
  };
  if (!take(root.record_pages(), std::numeric_limits<int>::max(), record_pages_) ||
      !take(root.checksum_pages(), CeilDiv(file_.data_size, block_size_), checksum_pages_) ||
      position != root_start) {
    return Invalid("misplaced pages");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> FooterReader::ReadBytes(ReadFile& file, Range bytes) const {
  const int64_t tail_start = file_.size - std::ssize(tail_);
  if (bytes.start >= tail_start) return tail_.substr(bytes.start - tail_start, bytes.size());
  return ReadString(file, bytes.start, bytes.size());
}

absl::Status FooterReader::Load(ReadFile& file, Page<Record>& page) const {
  if (!page.items.empty()) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(const std::string bytes, ReadBytes(file, page.bytes));
  if (Checksum(bytes) != page.checksum) return Invalid("a page whose checksum does not match");
  proto::RecordPage in;
  SK_RETURN_IF_ERROR(Parse(bytes, "a page of its footer", in));
  const int count = in.entries_size();
  if (in.parts_size() != count || in.offsets_size() != count || in.sizes_size() != count ||
      in.ndims_size() != count ||
      in.hashes_size() != (file_.origin != 0 ? 2 * int64_t{count} : 0)) {
    return Invalid("columns that differ in length");
  }
  std::vector<Record> records;
  records.reserve(count);
  int position = 0;
  for (int i = 0; i < count; ++i) {
    Record record{
        .entry = in.entries(i), .part = in.parts(i), .size = in.sizes(i), .offset = in.offsets(i)};
    SK_ASSIGN_OR_RETURN(record.box,
                        TakeBox(in.box_offsets(), in.box_extents(), in.ndims(i), position));
    const int64_t shifted = int64_t{record.entry} + file_.entry_shift;
    if (record.entry < page.covers.start || record.entry >= page.covers.stop || shifted < 0 ||
        shifted > std::numeric_limits<int>::max() || record.offset < 0 ||
        record.offset % kPieceAlignment != 0 || record.size < 0 ||
        record.size > file_.data_size - record.offset) {
      return Invalid("a misplaced record");
    }
    record.entry = static_cast<int>(shifted);
    if (file_.origin != 0) record.hash = {in.hashes(2 * i), in.hashes(2 * i + 1)};
    records.push_back(std::move(record));
  }
  std::ranges::sort(records, {}, SortKey);
  page.items = std::move(records);
  return absl::OkStatus();
}

absl::Status FooterReader::Load(ReadFile& file, Page<uint64_t>& page) const {
  if (!page.items.empty()) return absl::OkStatus();
  SK_ASSIGN_OR_RETURN(const std::string bytes, ReadBytes(file, page.bytes));
  if (Checksum(bytes) != page.checksum) return Invalid("a page whose checksum does not match");
  proto::ChecksumPage in;
  SK_RETURN_IF_ERROR(Parse(bytes, "a page of its footer", in));
  if (in.checksums_size() != page.covers.size()) return Invalid("a wrong number of checksums");
  page.items.assign(in.checksums().begin(), in.checksums().end());
  return absl::OkStatus();
}

absl::StatusOr<const Record*> FooterReader::Find(ReadFile& file, int entry, int part,
                                                 const Dims& origin) {
  const std::scoped_lock lock(mutex_);
  Page<Record>* page = PageAt(record_pages_, int64_t{entry} - file_.entry_shift);
  if (page == nullptr) return nullptr;
  SK_RETURN_IF_ERROR(Load(file, *page));
  const auto key = std::tie(std::as_const(entry), std::as_const(part), origin);
  const auto found = std::ranges::lower_bound(page->items, key, {}, SortKey);
  return found != page->items.end() && SortKey(*found) == key ? &*found : nullptr;
}

absl::StatusOr<std::vector<Record>> FooterReader::AllRecords(ReadFile& file) {
  const std::scoped_lock lock(mutex_);
  std::vector<Record> records;
  for (Page<Record>& page : record_pages_) {
    SK_RETURN_IF_ERROR(Load(file, page));
    records.insert(records.end(), page.items.begin(), page.items.end());
  }
  return records;
}

absl::StatusOr<uint64_t> FooterReader::ChecksumOf(ReadFile& file, int64_t block) {
  const std::scoped_lock lock(mutex_);
  Page<uint64_t>* page = PageAt(checksum_pages_, block);
  if (page == nullptr || block >= page->covers.stop) return Invalid("a block with no checksum");
  SK_RETURN_IF_ERROR(Load(file, *page));
  return page->items[block - page->covers.start];
}

absl::StatusOr<std::optional<Range>> FooterReader::FindDamage(ReadFile& file, int64_t offset,
                                                              std::span<const std::byte> data) {
  while (!data.empty()) {
    const int64_t size = std::min(block_size_, std::ssize(data));
    SK_ASSIGN_OR_RETURN(const uint64_t expected, ChecksumOf(file, offset / block_size_));
    if (Checksum(data.first(size)) != expected) return Range{offset, offset + size};
    offset += size;
    data = data.subspan(size);
  }
  return std::nullopt;
}

absl::StatusOr<bool> HasTrailer(ReadFile& file) {
  const int64_t size = std::min(file.size(), std::ssize(kMagic));
  SK_ASSIGN_OR_RETURN(const std::string end, ReadString(file, file.size() - size, size));
  return end == kMagic;
}

}  // namespace shardkeep
