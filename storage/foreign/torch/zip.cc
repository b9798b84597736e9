// The zip structures here follow PKWARE's APPNOTE.TXT, section 4.3.
#include "shardkeep/storage/foreign/torch/zip.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "shardkeep/base/bytes.h"
#include "shardkeep/base/checksum.h"
#include "shardkeep/base/status.h"
#include "shardkeep/base/text.h"
#include "shardkeep/storage/store_helpers.h"

namespace shardkeep {
namespace {

constexpr std::string_view kLocalHeader = "PK\3\4";
constexpr std::string_view kDirectoryHeader = "PK\1\2";
constexpr std::string_view kDescriptor = "PK\7\10";
constexpr std::string_view kEnd = "PK\5\6";
constexpr std::string_view kEnd64 = "PK\6\6";
constexpr std::string_view kEnd64Locator = "PK\6\7";
constexpr int64_t kLocalHeaderSize = 30;
constexpr size_t kDirectoryHeaderSize = 46;
constexpr int64_t kEndSize = 22;
constexpr int64_t kEnd64Size = 56;
constexpr int64_t kEnd64LocatorSize = 20;
constexpr int64_t kLongestComment = 0xffff;
// A 32-bit field with this value has its real value in the zip64 extra field.
constexpr int64_t kElsewhere = 0xffffffff;
constexpr int kStored = 0;
constexpr int kDeflated = 8;
// How much of an archive's end is read first: enough for the whole directory of an archive with one
// tensor.
constexpr int64_t kFirstTail = 1024;

// Returns the little-endian number of `size` bytes at offset `at`. Bytes beyond the end count as
// zeros, and a number beyond int64_t comes out negative.
int64_t Field(std::string_view record, size_t at, size_t size) {
  int64_t number = 0;
  if (at < record.size()) record.copy(reinterpret_cast<char*>(&number), size, at);
  return number;
}

// Returns numbers as little-endian bytes. Each pair is a number and its size in bytes.
std::string Fields(std::initializer_list<std::pair<int64_t, size_t>> fields) {
  std::string bytes;
  for (const auto& [number, size] : fields) {
    bytes.append(reinterpret_cast<const char*>(&number), size);
  }
  return bytes;
}

// Returns the fields that local and directory headers have in common before the CRC: the version
// that a reader needs, the flags, the method, and the time, which is midnight of 1 January 1980.
std::string Preamble(bool zip64, bool has_descriptor) {
  return Fields({{zip64 ? 45 : 20, 2}, {has_descriptor ? 8 : 0, 2}, {kStored, 2}, {0, 2}, {33, 2}});
}

bool LiesIn(int64_t offset, int64_t size, int64_t total) {
  return offset >= 0 && size >= 0 && offset <= total && size <= total - offset;
}

// A buffer with the end of an archive, which grows backwards as more of the archive is needed.
class Tail {
 public:
  Tail(ReadFile& file, Range bytes) : file_(file), bytes_(bytes) {}

  // Returns the archive's bytes from `offset` to its end. The view is valid until the next call.
  absl::StatusOr<std::string_view> From(int64_t offset) {
    const int64_t size = bytes_.size() - std::max<int64_t>(offset, 0);
    if (offset < 0 || size < 0 || size > kLargestZipDirectory) {
      return absl::DataLossError("its zip directory is out of place, or larger than " +
                                 HumanBytes(kLargestZipDirectory));
    }
    if (size > std::ssize(held_)) {
      SK_ASSIGN_OR_RETURN(held_, ReadString(file_, bytes_.start + offset, size));
    }
    return std::string_view(held_).substr(held_.size() - size);
  }

  // Returns the range of the directory, counted from the start of the archive.
  absl::StatusOr<Range> FindDirectory() {
    SK_ASSIGN_OR_RETURN(const int64_t end, FindEnd());
    SK_ASSIGN_OR_RETURN(std::string_view record, From(end));
    int64_t size = Field(record, 12, 4);
    int64_t offset = Field(record, 16, 4);
    SK_ASSIGN_OR_RETURN(record, From(std::max<int64_t>(end - kEnd64LocatorSize, 0)));
    if (record.starts_with(kEnd64Locator)) {
      SK_ASSIGN_OR_RETURN(record, From(Field(record, 8, 8)));
      if (!record.starts_with(kEnd64) || std::ssize(record) < kEnd64Size) {
        return absl::DataLossError("its zip64 end record is missing");
      }
      size = Field(record, 40, 8);
      offset = Field(record, 48, 8);
    }
    if (!LiesIn(offset, size, end)) return absl::DataLossError("its zip directory is out of place");
    return Range{offset, offset + size};
  }

 private:
  absl::StatusOr<int64_t> FindEnd() {
    for (const int64_t reach : {kFirstTail, kLongestComment + kEndSize}) {
      const int64_t start = std::max<int64_t>(bytes_.size() - reach, 0);
      SK_ASSIGN_OR_RETURN(const std::string_view tail, From(start));
      for (int64_t at = std::ssize(tail) - kEndSize; at >= 0; --at) {
        if (tail.substr(at).starts_with(kEnd) &&
            at + kEndSize + Field(tail, at + 20, 2) == std::ssize(tail)) {
          return start + at;
        }
      }
    }
    return absl::DataLossError(
        "it has no zip directory at its end, as after an unfinished download");
  }

  ReadFile& file_;
  Range bytes_;
  std::string held_;
};

void ApplyZip64(std::string_view extras, Zip::Member& member) {
  while (extras.size() >= 4) {
    const std::string_view body = extras.substr(4, Field(extras, 2, 2));
    size_t at = 0;
    for (int64_t* field : {&member.size, &member.packed_size, &member.offset}) {
      if (Field(extras, 0, 2) == 1 && *field == kElsewhere) *field = Field(body, 8 * at++, 8);
    }
    extras.remove_prefix(4 + body.size());
  }
}

// Checks a member's size and CRC. A recorded CRC of 0 passes, because torch.save can be told to
// store zeros in place of CRCs.
absl::Status CheckContents(const Zip::Member& member, int64_t size, uint32_t crc) {
  if (size == member.size && (member.crc == 0 || member.crc == crc)) return absl::OkStatus();
  return absl::DataLossError("the CRC of " + Quoted(member.name) + " does not match");
}

}  // namespace

absl::StatusOr<Zip> Zip::Open(ReadFile& file, Range bytes) {
  Tail tail(file, bytes);
  SK_ASSIGN_OR_RETURN(const Range place, tail.FindDirectory());
  SK_ASSIGN_OR_RETURN(std::string_view rest, tail.From(place.start));
  rest = rest.substr(0, place.size());
  Zip zip;
  zip.bytes_ = bytes;
  zip.id_ = Checksum(rest);
  while (!rest.empty()) {
    const size_t name_size = Field(rest, 28, 2);
    const size_t extras_size = Field(rest, 30, 2);
    const size_t size = kDirectoryHeaderSize + name_size + extras_size + Field(rest, 32, 2);
    if (!rest.starts_with(kDirectoryHeader) || size > rest.size()) {
      return absl::DataLossError("its zip directory is invalid");
    }
    Member member{.name = std::string(rest.substr(kDirectoryHeaderSize, name_size)),
                  .offset = Field(rest, 42, 4),
                  .packed_size = Field(rest, 20, 4),
                  .size = Field(rest, 24, 4),
                  .crc = static_cast<uint32_t>(Field(rest, 16, 4)),
                  .method = static_cast<int>(Field(rest, 10, 2)),
                  .encrypted = (Field(rest, 8, 2) & 1) != 0};
    ApplyZip64(rest.substr(kDirectoryHeaderSize + name_size, extras_size), member);
    if (!LiesIn(member.offset, member.packed_size, bytes.size()) || member.size < 0 ||
        (member.method == kStored && !member.encrypted && member.size != member.packed_size)) {
      return absl::DataLossError("the sizes of " + Quoted(member.name) + " are invalid");
    }
    zip.members_.push_back(std::move(member));
    rest.remove_prefix(size);
  }
  std::ranges::sort(zip.members_, {}, &Member::name);
  const auto twice = std::ranges::adjacent_find(zip.members_, {}, &Member::name);
  if (twice != zip.members_.end()) return absl::DataLossError("it has two " + Quoted(twice->name));
  return zip;
}

const Zip::Member* Zip::Find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(members_, name, {}, &Member::name);
  return found != members_.end() && found->name == name ? &*found : nullptr;
}

absl::StatusOr<Packed> Zip::Locate(ReadFile& file, const Member& member) const {
  if (member.encrypted || (member.method != kStored && member.method != kDeflated)) {
    return absl::UnimplementedError(Quoted(member.name) +
                                    " is encrypted, or zipped by another method than deflate");
  }
  const int64_t size = std::min(kLocalHeaderSize, bytes_.size() - member.offset);
  SK_ASSIGN_OR_RETURN(const std::string header,
                      ReadString(file, bytes_.start + member.offset, size));
  const int64_t start =
      member.offset + kLocalHeaderSize + Field(header, 26, 2) + Field(header, 28, 2);
  if (!header.starts_with(kLocalHeader) || !LiesIn(start, member.packed_size, bytes_.size())) {
    return absl::DataLossError("the header of " + Quoted(member.name) + " is invalid");
  }
  return Packed{{bytes_.start + start, bytes_.start + start + member.packed_size},
                member.method == kStored ? Compression::kStored : Compression::kDeflate,
                member.size,
                member.crc};
}

absl::StatusOr<std::string> Zip::Read(ReadFile& file, const Member& member, int64_t most) const {
  SK_ASSIGN_OR_RETURN(const Packed run, Locate(file, member));
  SK_ASSIGN_OR_RETURN(std::string contents, Unpack(file, run, std::min(member.size, most)));
  SK_RETURN_IF_ERROR(CheckContents(member, std::ssize(contents), Crc32(0, AsBytes(contents))));
  return contents;
}

absl::Status Zip::CheckCrcs(ReadFile& file) const {
  for (const Member& member : members_) {
    SK_ASSIGN_OR_RETURN(const Packed run, Locate(file, member));
    int64_t size = 0;
    uint32_t crc = 0;
    if (run.compression == Compression::kStored) {
      size = run.bytes.size();
      SK_ASSIGN_OR_RETURN(crc, Crc32Of(file, run.bytes.start, size));
    } else {
      SK_RETURN_IF_ERROR(
          UnpackTo(file, run, std::min(member.size, kLargestUnpacked), [&](std::string_view part) {
            size += std::ssize(part);
            crc = Crc32(crc, AsBytes(part));
            return absl::OkStatus();
          }));
    }
    SK_RETURN_IF_ERROR(CheckContents(member, size, crc));
  }
  return absl::OkStatus();
}

void ZipWriter::Add(std::string name, std::string_view contents) {
  Begin({std::move(name), std::ssize(contents), Crc32(0, AsBytes(contents))}, 1);
  file_.Append(contents);
}

// A record's CRC is not known until its bytes have been written, so the CRC follows them, in a data
// descriptor.
void ZipWriter::Add(std::string name, Record record) {
  const int64_t size = record.size;
  Begin({.name = std::move(name), .size = size, .record = 0}, kAlignment);
  members_.back().record = file_.AppendRecord(std::move(record));
  file_.Append(kDescriptor);
  file_.AppendCrcOf(members_.back().record);
  const size_t width = size >= kElsewhere ? 8 : 4;
  file_.Append(Fields({{size, width}, {size, width}}));
}

void ZipWriter::Begin(Member member, int64_t alignment) {
  member.offset = file_.size() - start_;
  const bool zip64 = member.size >= kElsewhere;
  const int64_t known = member.record >= 0 ? 0 : member.size;
  std::string extras = zip64 ? Fields({{1, 2}, {16, 2}, {known, 8}, {known, 8}}) : "";
  if (alignment > 1) {
    // An extra field of padding aligns the data. "FB" is the tag that torch gives that field.
    const int64_t end = file_.size() + kLocalHeaderSize + std::ssize(member.name + extras) + 4;
    const int64_t padding = RoundUp(end, alignment) - end;
    extras += "FB" + Fields({{padding, 2}}) + std::string(padding, 'Z');
  }
  const int64_t size = zip64 ? kElsewhere : known;
  file_.Append(kLocalHeader);
  file_.Append(Preamble(zip64, member.record >= 0));
  file_.Append(Fields({{member.crc, 4},
                       {size, 4},
                       {size, 4},
                       {std::ssize(member.name), 2},
                       {std::ssize(extras), 2}}));
  file_.Append(member.name + extras);
  members_.push_back(std::move(member));
}

void ZipWriter::Finish() {
  const int64_t directory = file_.size() - start_;
  for (const Member& member : members_) {
    std::string wide;
    const auto narrow = [&](int64_t number) {
      if (number >= kElsewhere) wide += Fields({{number, 8}});
      return Fields({{std::min(number, kElsewhere), 4}});
    };
    std::string sizes = narrow(member.size);
    sizes += narrow(member.size);
    const std::string offset = narrow(member.offset);
    if (!wide.empty()) wide.insert(0, Fields({{1, 2}, {std::ssize(wide), 2}}));
    file_.Append(kDirectoryHeader);
    file_.Append(Fields({{45, 2}}) + Preamble(!wide.empty(), member.record >= 0));
    if (member.record >= 0) {
      file_.AppendCrcOf(member.record);
    } else {
      file_.Append(Fields({{member.crc, 4}}));
    }
    file_.Append(sizes);
    // The last fields say that there is no comment, that this is the first disk, and that there are
    // no attributes.
    file_.Append(Fields({{std::ssize(member.name), 2}, {std::ssize(wide), 2}, {0, 2}, {0, 8}}));
    file_.Append(absl::StrCat(offset, member.name, wide));
  }
  constexpr int64_t kMostMembers = 0xffff;
  const int64_t end = file_.size() - start_;
  const int64_t count = std::ssize(members_);
  if (count >= kMostMembers || end >= kElsewhere) {
    file_.Append(kEnd64);
    file_.Append(Fields({{kEnd64Size - 12, 8},
                         {45, 2},
                         {45, 2},
                         {0, 8},
                         {count, 8},
                         {count, 8},
                         {end - directory, 8},
                         {directory, 8}}));
    file_.Append(kEnd64Locator);
    file_.Append(Fields({{0, 4}, {end, 8}, {1, 4}}));
  }
  const int64_t listed = std::min(count, kMostMembers);
  file_.Append(kEnd);
  file_.Append(Fields({{0, 4},
                       {listed, 2},
                       {listed, 2},
                       {std::min(end - directory, kElsewhere), 4},
                       {std::min(directory, kElsewhere), 4},
                       {0, 2}}));
}

}  // namespace shardkeep
